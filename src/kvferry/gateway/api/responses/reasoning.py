"""A reasoning item's `encrypted_content`, which is all that some clients send back of it.

It is encoded and not encrypted, since the same item shows the same text in its `content`.
"""

from base64 import b64decode, b64encode

_PREFIX = "kvferry.base64."


def encode_reasoning(text: str) -> str:
    return _PREFIX + b64encode(text.encode()).decode()


def decode_reasoning(content: str | None) -> str:
    """Another server's content can't be read, and a conversation goes on without it."""
    if not content or not content.startswith(_PREFIX):
        return ""
    try:
        return b64decode(content.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        return ""
