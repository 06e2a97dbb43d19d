"""`/dashboard`: one page. It holds no data, and asks the admin routes as any client would."""

from base64 import b64encode
from hashlib import sha256
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from kvferry.gateway.endpoint import Endpoint


def dashboard_endpoint() -> Endpoint:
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

    async def answer(http: Request) -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": policy})

    return Endpoint("GET /dashboard", answer, "anyone", "The dashboard.", "text/html")


def _hash(source: str) -> str:
    return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"
