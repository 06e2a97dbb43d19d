"""Writing lines to a place that may stall or fill up, without ever making the caller wait."""

import atexit
import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

_LAST_WRITES_S = 2.0


class LineWriter:
    """A thread does the writing. Lines that it can't take or can't write are dropped."""

    def __init__(
        self,
        write: Callable[[bytes], None],
        backlog_bytes: int,
        on_resume: Callable[[int], None],
    ) -> None:
        """`on_resume` gets the number of dropped lines, once the writer has caught up again."""
        self.dropped = 0
        self._write = write
        self._free_bytes = backlog_bytes
        self._on_resume = on_resume
        self._backlog: deque[bytes] = deque()
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name="writer", daemon=True).start()
        atexit.register(self.drain)

    def put(self, lines: bytes) -> None:
        with self._changed:
            if self._free_bytes > 0:
                self._free_bytes -= len(lines)
                self._backlog.append(lines)
                self._changed.notify_all()
            else:
                self.dropped += lines.count(b"\n")

    def drain(self) -> None:
        """Wait, for a short time at most, until all is written."""
        with self._changed:
            self._changed.wait_for(lambda: not self._backlog, _LAST_WRITES_S)

    def _run(self) -> None:
        reported = 0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog)
            lines, lost = self._backlog[0], 0
            try:
                self._write(lines)
            except OSError:
                lost = lines.count(b"\n")
            with self._changed:
                self._free_bytes += len(self._backlog.popleft())
                self.dropped += lost
                self._changed.notify_all()
                unreported = 0 if lost or self._backlog else self.dropped - reported
            if unreported:
                reported += unreported
                self._on_resume(unreported)


def write_whole(file: int, lines: bytes) -> None:
    """A full disk takes the start of a write, which is then cut off the file again."""
    written = 0
    try:
        while written < len(lines):
            written += os.write(file, lines[written:])
    except OSError:
        if written:
            with suppress(OSError):  # A pipe can't take anything back.
                os.ftruncate(file, os.lseek(file, -written, os.SEEK_CUR))
        raise
