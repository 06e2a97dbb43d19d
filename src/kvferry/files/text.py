"""Text files, as editors and spreadsheets save them."""

import codecs
from pathlib import Path

from kvferry.protocol.errors import UsageError


def read_text(path: Path) -> str:
    """Read UTF-8, or UTF-16 with its byte order mark, with any line ends."""
    try:
        data = path.expanduser().read_bytes()
    except OSError as error:
        raise UsageError(f"Can't read {path}: {error.strerror}.") from None
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line} isn't UTF-8 text. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
