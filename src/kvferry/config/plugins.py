"""Loading optional code: a user's own class, or one of kvferry's extras."""

import importlib
import inspect
import runpy
from importlib.util import find_spec
from typing import Any

from kvferry.protocol.errors import UsageError, blaming_input


def load_user_class(flag: str, name: str, base: type, package: str) -> Any:
    """Load FILE.py:CLASS or MODULE:CLASS. It must extend `base`, which `package` exports."""
    where, _, class_name = name.rpartition(":")
    if not where:
        raise UsageError(f"{flag} must be FILE.py:CLASS or MODULE:CLASS; not {name!r}.")
    with blaming_input(f"Can't load {flag} {name}."):
        is_file = where.endswith(".py")
        names = runpy.run_path(where) if is_file else vars(importlib.import_module(where))
    found = names.get(class_name)
    if not (isinstance(found, type) and issubclass(found, base)) or inspect.isabstract(found):
        (method,) = base.__abstractmethods__  # type: ignore[attr-defined]
        raise UsageError(
            f"{flag} {name}: {where} has no class {class_name} that extends "
            f"{package}.{base.__name__} and defines `{method}`."
        )
    return found


def require_extra(what: str, module: str, extra: str) -> None:
    try:
        if find_spec(module):
            return
    except ModuleNotFoundError:  # Its parent package is missing too.
        pass
    raise UsageError(
        f"{what} needs kvferry's extra `{extra}`. In its checkout, run "
        f"`pip install '.[{extra}]'`, or `./run install {extra}` if you use ./run."
    )
