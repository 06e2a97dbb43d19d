"""The server's log. Streams share its process, so no line may wait for a reader or a disk."""

import io
import logging
import logging.handlers
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path

from kvferry.config.files import user_path
from kvferry.observe.line_writer import LineWriter, write_whole
from kvferry.observe.settings import LogSettings
from kvferry.protocol.errors import UsageError, counted

log = logging.getLogger(__name__)

_BACKLOG_BYTES = 1 << 20
_FILE_BYTES = 50 << 20
_OLD_FILES = 4

writers: dict[str, LineWriter] = {}
"""The log's writers, by destination: `stderr` and `log_dir`."""


def set_up_logging(settings: LogSettings) -> None:
    logging.getLogger("kvferry").setLevel(settings.log_level.upper())
    if writers:  # A benchmark starts one server after another.
        return
    console = logging.root.handlers[0]
    if isinstance(console, logging.StreamHandler) and console.stream is sys.stderr:
        # Libraries' warnings don't pass through our handler, so the stream itself is replaced.
        sys.stderr = _StandardError("stderr", partial(write_whole, sys.stderr.fileno()))
        console.setStream(sys.stderr)
    if settings.log_dir:
        folder = user_path(settings.log_dir)
        try:
            file = _RotatingFile(folder.absolute() / "kvferry.log")
        except OSError as error:
            raise UsageError(f"Can't write to --log-dir {folder}: {error.strerror}.") from None
        copy = logging.StreamHandler(_LogStream("log_dir", file.write))
        copy.setFormatter(console.formatter)
        logging.root.addHandler(copy)


@contextmanager
def log_held_back() -> Iterator[None]:
    """What is logged meanwhile reaches standard error afterwards."""
    console = logging.root.handlers[0]
    held = logging.handlers.MemoryHandler(sys.maxsize, sys.maxsize, console)
    logging.root.handlers[0] = held
    drain_log()
    try:
        yield
    finally:
        logging.root.handlers[0] = console
        held.close()
        drain_log()


def drain_log() -> None:
    for writer in writers.values():
        writer.drain()


class _LogStream(io.TextIOBase):
    encoding = "utf-8"

    def __init__(self, destination: str, write: Callable[[bytes], None]) -> None:
        def on_resume(dropped: int) -> None:
            log.warning("The log (%s) has dropped %s", destination, counted(dropped, "line"))

        self._writer = writers[destination] = LineWriter(write, _BACKLOG_BYTES, on_resume)

    def write(self, text: str) -> int:
        self._writer.put(text.encode(errors="backslashreplace"))
        return len(text)


class _StandardError(_LogStream):
    """Progress bars and child processes ask for the real file."""

    def fileno(self) -> int:
        return 2

    def isatty(self) -> bool:
        return bool(sys.__stderr__ and sys.__stderr__.isatty())


class _RotatingFile:
    """The standard library's handler would tear lines on a full disk, and print a traceback."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.write(b"")

    def write(self, lines: bytes) -> None:
        """The file is opened each time, since anyone may move or delete it."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab", buffering=0) as file:
            write_whole(file.fileno(), lines)
            is_full = file.tell() >= _FILE_BYTES
        if is_full:
            paths = [self._path, *(Path(f"{self._path}.{n + 1}") for n in range(_OLD_FILES))]
            for newer, older in reversed(list(pairwise(paths))):
                if newer.exists():
                    newer.replace(older)
