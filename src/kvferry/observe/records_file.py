"""The file of `serve --records`: live traffic as a trace."""

import logging
import time
from dataclasses import dataclass
from itertools import count

import msgspec

from kvferry.config.files import user_path
from kvferry.observe.line_writer import LineWriter, write_whole
from kvferry.observe.records import Record, encode
from kvferry.protocol.control import Arrived, Recorded
from kvferry.protocol.errors import UsageError, counted

log = logging.getLogger(__name__)

_BACKLOG_BYTES = 64 << 20
"""The end of one long request releases the records of all that came after it."""


@dataclass
class _PendingRecord:
    gateway: str
    arrival_s: float
    record: Record | None = None


class RecordsFile:
    """Writes in arrival order, so a record waits until all earlier requests have ended.

    A request arrives when this hears of it, as the gateways' clocks may differ.
    """

    def __init__(self, file: str) -> None:
        self._origin: float | None = None
        self._unwritten: dict[str, _PendingRecord] = {}
        path = user_path(file)
        try:
            if path.is_file() and path.stat().st_size:
                names = (path.with_name(f"{path.name}.{number}") for number in count(1))
                kept = path.rename(next(name for name in names if not name.exists()))
                log.info("The earlier records are now in %s", kept)
            self._file = path.open("wb", buffering=0)
        except OSError as error:
            raise UsageError(f"Can't write --records {path}: {error.strerror}.") from None
        self._is_failing = False
        self.writer = LineWriter(self._write_line, _BACKLOG_BYTES, self._on_resume)

    def take(self, gateway: str, call: Arrived | Recorded) -> None:
        if isinstance(call, Arrived):
            self.arrived(gateway, call.request, time.monotonic())
        else:
            self.ended(call.request, call.record)

    def arrived(self, gateway: str, request: str, now: float) -> None:
        if self._origin is None:
            self._origin = now
        self._unwritten[request] = _PendingRecord(gateway, round(now - self._origin, 6))

    def ended(self, request: str, record: bytes) -> None:
        if entry := self._unwritten.get(request):
            untimed = msgspec.json.decode(record, type=Record)
            entry.record = msgspec.structs.replace(untimed, arrival_s=entry.arrival_s)
            self._write()

    def lose(self, gateway: str) -> None:
        """Its open requests will never be heard of again."""
        entries = self._unwritten.items()
        self._unwritten = {id: e for id, e in entries if e.record or e.gateway != gateway}
        self._write()

    def _write(self) -> None:
        unwritten = self._unwritten
        while unwritten and (oldest := unwritten[id := next(iter(unwritten))].record):
            del unwritten[id]
            self.writer.put(encode([oldest]))

    def _write_line(self, line: bytes) -> None:
        try:
            write_whole(self._file.fileno(), line)
        except OSError as error:
            if not self._is_failing:
                log.warning("Records are dropped until --records can be written: %s", error)
            self._is_failing = True
            raise

    def _on_resume(self, dropped: int) -> None:
        self._is_failing = False
        log.warning("--records has dropped %s", counted(dropped, "record"))
