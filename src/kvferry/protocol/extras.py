"""Optional dependencies."""

from importlib.util import find_spec

from kvferry.protocol.errors import UsageError


def require_extra(what: str, module: str, extra: str) -> None:
    try:
        if find_spec(module):
            return
    except ModuleNotFoundError:  # of the package around it
        pass
    raise UsageError(
        f"{what} needs kvferry's extra `{extra}`. In its checkout, run "
        f"`pip install '.[{extra}]'`, or `./run install {extra}` if you use ./run."
    )
