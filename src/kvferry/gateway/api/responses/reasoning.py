"""The reasoning that a client asks for, and the form in which it can carry reasoning back."""

from base64 import b64decode, b64encode

from msgspec import Struct

from kvferry.gateway.generation_request import Effort

_PREFIX = "kvferry.base64."


class ReasoningOptions(Struct):
    effort: Effort | None = None


def encode_reasoning(text: str) -> str:
    """For `encrypted_content`, which is all that some clients send back of a reasoning item.

    It isn't encrypted, since the same item shows the same text in its `content`.
    """
    return _PREFIX + b64encode(text.encode()).decode()


def decode_reasoning(content: str | None) -> str:
    """Another server's content can't be read, and a conversation goes on without it."""
    if not content or not content.startswith(_PREFIX):
        return ""
    try:
        return b64decode(content.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        return ""
