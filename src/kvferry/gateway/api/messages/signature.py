"""The signature of a thinking block. Nothing checks it, but clients drop a block without one.

With `display: omitted` a block has no text. Its signature then carries the reasoning, so that the
next turn's prompt has it all the same.
"""

from base64 import b64decode, b64encode

_PREFIX = "kvferry:"


def signature_of(omitted_reasoning: str) -> str:
    return _PREFIX + b64encode(omitted_reasoning.encode()).decode()


def reasoning_in(signature: str | None) -> str:
    """Another server's signature has none that we can read."""
    if not (signature and signature.startswith(_PREFIX)):
        return ""
    try:
        return b64decode(signature.removeprefix(_PREFIX)).decode()
    except ValueError:
        return ""
