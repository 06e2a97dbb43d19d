"""The process that talks to Vineyard. It answers the calls of one instance.

Vineyard evicts nothing and knows no recency, so the machine's clients share an index in SQLite.
"""

import os
import signal
import socket
import sqlite3
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import vineyard

from kvferry.config.files import cache_folder
from kvferry.kv.store.values import PREFIX, size_of
from kvferry.processes import follow_parent
from kvferry.protocol.block_hashes import fingerprint
from kvferry.rpc.framing import msgpack_frame, receive_frames

_STUCK_S = 60
"""While it waits for a frozen server, only a signal can end it."""


class VineyardClient:
    def __init__(self, path: str, limit_bytes: int) -> None:
        self._vineyard = vineyard.connect(path)
        self._limit_bytes = limit_bytes
        file = (
            cache_folder("vineyard")
            / f"{fingerprint(socket.gethostname(), os.path.realpath(path))}.db"
        )
        try:
            self._open_index(file)
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise
            file.unlink()
            self._open_index(file)

    def _open_index(self, file: Path) -> None:
        """Opens the index, and brings it into line with what the server has."""
        self._index = sqlite3.connect(file, _STUCK_S, isolation_level=None)
        self._index.execute("PRAGMA synchronous = OFF")
        with self._locked_index() as index:
            index.execute("CREATE TABLE IF NOT EXISTS used (name PRIMARY KEY, size, time)")
            index.execute("CREATE INDEX IF NOT EXISTS by_time ON used (time, size)")
            held = self._vineyard.list_names(f"{PREFIX}*", False, 2**31)
            gone = [row for row in index.execute("SELECT name FROM used") if row[0] not in held]
            index.executemany("DELETE FROM used WHERE name = ?", gone)
            rows = [(name, size_of(name)) for name in held if name.rpartition(":")[2].isdecimal()]
            index.executemany("INSERT OR IGNORE INTO used VALUES (?, ?, 0)", rows)

    def touch(self, names: list[str]) -> list[bool]:
        found = [self._find(name) is not None for name in names]
        if any(found):
            with self._locked_index() as index:
                index.executemany("UPDATE used SET time = ? WHERE name = ?", _stamped(names))
        return found

    def get(self, names: list[str]) -> list[bytes | None]:
        return list(map(self._read, names))

    def put(self, values: dict[str, bytes]) -> bool:
        """Returns whether the server had room."""
        with self._locked_index() as index:
            rows = [(name, size_of(name), time) for time, name in _stamped(list(values))]
            index.executemany("INSERT OR REPLACE INTO used VALUES (?, ?, ?)", rows)
            (total,) = index.execute("SELECT total(size) FROM used").fetchone()
            evicted = self._evict(total - self._limit_bytes)
            try:
                for name, value in values.items():
                    if name not in evicted and self._find(name) is None:
                        self._write(name, value)
            except vineyard.NotEnoughMemoryException:
                self.delete([name for name in values if self._find(name) is None])
                self._evict(2 * sum(map(size_of, values)))
                return False
        return True

    def delete(self, names: list[str]) -> None:
        for name in names:
            if (id := self._find(name)) is not None:
                with suppress(vineyard.ObjectNotExistsException):
                    self._vineyard.delete(id)
                self._vineyard.drop_name(name)
            self._index.execute("DELETE FROM used WHERE name = ?", [name])

    @contextmanager
    def _locked_index(self) -> Iterator[sqlite3.Connection]:
        """Locks out other clients. Two writers of a name would leave an object unnamed."""
        self._index.execute("BEGIN IMMEDIATE")
        with self._index:
            yield self._index

    def _evict(self, excess_bytes: float) -> list[str]:
        names = []
        for name, size in self._index.execute("SELECT name, size FROM used ORDER BY time"):
            if excess_bytes <= 0:
                break
            names.append(name)
            excess_bytes -= size
        self.delete(names)
        return names

    def _find(self, name: str) -> Any:
        with suppress(vineyard.ObjectNotExistsException):
            return self._vineyard.get_name(name, False)
        return None

    def _read(self, name: str) -> bytes | None:
        if (id := self._find(name)) is None:
            return None
        try:
            return bytes(memoryview(self._vineyard.get_meta(id).get_member("bytes")))
        except (RuntimeError, TypeError):  # The name's object is gone, or isn't one of ours.
            return b""

    def _write(self, name: str, value: bytes) -> None:
        blob = self._vineyard.create_blob(len(value))
        memoryview(blob).cast("B")[:] = value
        meta = vineyard.ObjectMeta()  # A blob itself can have no name.
        meta["typename"], meta["nbytes"] = "kvferry::Block", len(value)
        meta.add_member("bytes", blob.seal(self._vineyard))
        id = self._vineyard.create_metadata(meta).id
        self._vineyard.persist(id)
        self._vineyard.put_name(id, name)


def _stamped(names: list[str]) -> list[tuple[int, str]]:
    now = time.time_ns()
    return [(now - place, name) for place, name in enumerate(names)]


def main(path: str, limit_bytes: int) -> None:
    in_call = threading.Lock()  # Exiting within a write would leave an object that nothing names.
    instance, client = follow_parent(in_call.acquire), None
    with suppress(OSError):
        for call in receive_frames(instance):
            method, argument = msgspec.msgpack.decode(call)
            signal.alarm(_STUCK_S)
            try:
                with in_call:
                    client = client or VineyardClient(path, limit_bytes)
                    reply = None, getattr(client, method)(argument)
            except (RuntimeError, OSError, sqlite3.Error) as error:
                reply = repr(error), None  # type: ignore[assignment]
            signal.alarm(0)
            instance.sendall(msgpack_frame(reply))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
