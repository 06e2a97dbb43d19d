"""Text files, as editors and spreadsheets save them."""

import codecs
import gzip
import os
import shutil
import zlib
from pathlib import Path

from kvferry.protocol.errors import UsageError

_GZIP_MAGIC = b"\x1f\x8b"


def user_path(given: str) -> Path:
    """Unlike `Path.expanduser`, this doesn't raise at a `~name` that is nobody's."""
    return Path(os.path.expanduser(given))  # noqa: PTH111


def user_program(given: str) -> str | None:
    """By its path, or by its name on PATH."""
    return shutil.which(user_path(given) if "/" in given else given)


def read_text(path: Path, *, lenient: bool = False) -> str:
    """Read UTF-8, or UTF-16 with its byte order mark, with any line ends, gzipped or not.

    `lenient` lets other encodings pass, for a file in which only the ASCII parts matter.
    """
    try:
        data = path.read_bytes()
        if data.startswith(_GZIP_MAGIC):
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"Can't read {path}: {cause}.") from None
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode(
            "utf-16" if is_utf16 else "utf-8-sig", "replace" if lenient else "strict"
        )
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line} isn't UTF-8 text. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def cache_folder(name: str) -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kvferry", name)
    folder.mkdir(parents=True, exist_ok=True)
    return folder
