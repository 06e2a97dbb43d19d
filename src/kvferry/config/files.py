"""Paths and text files that users name."""

import gzip
import io
import json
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
    """Find a program by its path, or by its name on PATH."""
    return shutil.which(user_path(given) if "/" in given else given)


def read_text(path: Path, *, lenient: bool = False) -> str:
    """Read UTF-8, UTF-16 or UTF-32 with any line ends, gzipped or not.

    `lenient` lets other encodings pass, for a file in which only the ASCII parts matter.
    """
    try:
        data = path.read_bytes()
        if data.startswith(_GZIP_MAGIC):
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"Can't read {path}: {cause}.") from None
    # Statistical detectors guess, and a wrong guess would silently change a key or a template.
    encoding, errors = json.detect_encoding(data), "replace" if lenient else "strict"
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding, errors).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line} isn't UTF-8 text. Save it as UTF-8.") from None


def cache_folder(name: str) -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kvferry", name)
    folder.mkdir(parents=True, exist_ok=True)
    return folder
