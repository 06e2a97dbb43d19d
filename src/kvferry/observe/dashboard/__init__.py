"""`/dashboard`: one page. It holds no data, and asks the admin routes as any client would."""

from base64 import b64encode
from hashlib import sha256
from importlib.resources import files


def dashboard_page() -> tuple[str, str]:
    """Returns its HTML and its Content-Security-Policy."""
    page, style, *scripts = (
        files(__name__).joinpath(name).read_text("utf-8")
        for name in ("page.html", "style.css", "dom.js", "charts.js", "cluster.js", "main.js")
    )
    script = "\n".join(scripts)
    page = page.replace("/* style */", style).replace("/* script */", script)
    policy = (
        f"default-src 'none'; connect-src 'self'; img-src data:; frame-ancestors 'none'; "
        f"style-src {_hash(style)}; script-src {_hash(script)}"
    )
    return page, policy


def _hash(source: str) -> str:
    return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"
