"""A response store in an SQLite file, which the gateways of one machine share."""

import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from kvferry.gateway.response_store.backend import (
    FIRST_EPOCH,
    FOREIGN_LEASES,
    FORMAT_VERSION,
    OVERHEAD_BYTES,
    TIMEOUT_S,
    Claim,
    FormatVersionError,
    LogPage,
    NewResponse,
    ResponseStoreError,
    StoredResponse,
    StoreFullError,
    Turn,
)
from kvferry.gateway.response_store.settings import ResponseStoreSettings
from kvferry.rpc.socket_file import make_private_folder

_APPLICATION_ID = int.from_bytes(b"kvfr")
_EXPIRED_PER_CALL = 256
_NOW = "((julianday('now') - 2440587.5) * 86400)"
_HELD = "id = ? AND epoch = ? AND lease_until IS NOT NULL"
_VISIBLE = f"id = ? AND owner = ? AND (expires_at IS NULL OR expires_at > {_NOW})"

# Large values have a table of their own, since SQLite rewrites a whole row to change one column.
_SCHEMA = (
    """CREATE TABLE responses (
        id TEXT PRIMARY KEY, owner TEXT, fingerprint TEXT, epoch INTEGER, crashes INTEGER,
        entries INTEGER, lease_until REAL, expires_at REAL)""",
    "CREATE INDEX by_lease ON responses (lease_until) WHERE lease_until IS NOT NULL",
    "CREATE INDEX by_expiry ON responses (expires_at) WHERE expires_at IS NOT NULL",
    "CREATE TABLE turns (id TEXT PRIMARY KEY, parent TEXT)",
    "CREATE INDEX by_parent ON turns (parent)",
    "CREATE TABLE parts (id TEXT, name, data BLOB, PRIMARY KEY (id, name))",
    "CREATE TABLE usage (bytes INTEGER)",
    "INSERT INTO usage VALUES (0)",
    *(
        f"""CREATE TRIGGER {table}_{change} AFTER {change} ON {table}
        BEGIN UPDATE usage SET bytes = bytes {amount}; END"""
        for table, change, amount in (
            ("parts", "INSERT", "+ length(new.data)"),
            ("parts", "DELETE", "- length(old.data)"),
            ("turns", "INSERT", f"+ {OVERHEAD_BYTES}"),
            ("turns", "DELETE", f"- {OVERHEAD_BYTES}"),
        )
    ),
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
"""A part's name is input, output, snapshot or job, or the index of an entry of the log."""


class SqliteStore:
    """One thread at a time may use it."""

    def __init__(self, path: Path, settings: ResponseStoreSettings, *, is_lasting: bool) -> None:
        self._path = path
        self._settings = settings
        self._is_lasting = is_lasting
        self._connection: sqlite3.Connection | None = None
        self._file: int | None = None

    def check(self) -> None:
        with self._transaction("DEFERRED"):
            pass

    def create(self, new: NewResponse) -> bool:
        with self._transaction():
            if new.parent and not self._row("SELECT 1 FROM turns WHERE id = ?", new.parent):
                return False
            self._run("INSERT INTO turns VALUES (?, ?)", new.id, new.parent)
            self._run(
                f"INSERT INTO responses VALUES (?, ?, ?, {FIRST_EPOCH}, 0, 0, {_NOW} + ?, NULL)",
                *(new.id, new.owner, new.fingerprint, self._settings.response_lease_s),
            )
            self._put(new.id, {"input": new.input, "snapshot": new.snapshot, "job": new.job})
            self._make_room()
            return True

    def append(self, id: str, epoch: int, index: int, entry: bytes) -> bool:
        with self._transaction():
            if not (row := self._row(f"SELECT entries FROM responses WHERE {_HELD}", id, epoch)):
                return False
            if row[0] == index:
                self._put(id, {index: entry})
                self._run(
                    "UPDATE responses SET entries = ? + 1, crashes = 0 WHERE id = ?", index, id
                )
                self._make_room()
            return True

    def finish(self, id: str, epoch: int, snapshot: bytes, output: bytes, entry: bytes) -> bool:
        with self._transaction():
            if not (row := self._row(f"SELECT entries FROM responses WHERE {_HELD}", id, epoch)):
                return False
            self._run("DELETE FROM parts WHERE id = ? AND name IN ('snapshot', 'job')", id)
            self._put(id, {"snapshot": snapshot, "output": output, row[0]: entry})
            if output or entry:
                self._make_room()
            self._run(
                f"UPDATE responses SET lease_until = NULL, expires_at = {_NOW} + ?, entries = ? "
                "WHERE id = ?",
                *(self._settings.response_ttl_s, row[0] + bool(entry), id),
            )
            return True

    def renew(self, leases: Mapping[str, int]) -> list[str]:
        sql = f"UPDATE responses SET lease_until = {_NOW} + ? WHERE {_HELD}"
        lease_s = self._settings.response_lease_s
        with self._transaction():
            return [id for id in leases if not self._run(sql, lease_s, id, leases[id]).rowcount]

    def release(self, id: str, epoch: int) -> None:
        changes = f"lease_until = {_NOW}, epoch = epoch + 1, crashes = crashes - 1"
        with self._transaction():
            self._run(f"UPDATE responses SET {changes} WHERE {_HELD}", id, epoch)

    def claim(self, fingerprints: Sequence[str]) -> Claim | None:
        lease_s, served = self._settings.response_lease_s, ", ".join("?" * len(fingerprints))
        query = (
            "SELECT id, epoch + 1, owner, fingerprint, crashes + 1 FROM responses "
            f"WHERE lease_until <= {_NOW} "
            f"AND (fingerprint IN ({served}) OR lease_until + ? <= {_NOW}) "
            "ORDER BY lease_until LIMIT 1"
        )
        lapsed = partial(self._row, query, *fingerprints, FOREIGN_LEASES * lease_s)
        with self._transaction("DEFERRED"):  # There is seldom one, and looking takes no lock.
            if not lapsed():
                return None
        with self._transaction():
            if not (row := lapsed()):
                return None
            id, epoch, owner, made_by, crashes = row
            self._run(
                f"UPDATE responses SET epoch = ?, crashes = ?, lease_until = {_NOW} + ? "
                "WHERE id = ?",
                *(epoch, crashes, lease_s, id),
            )
            snapshot, job = self._part(id, "snapshot"), self._part(id, "job")
            return Claim(id, epoch, owner, made_by, crashes, snapshot, job)

    def get(self, id: str, owner: str) -> StoredResponse | None:
        with self._transaction("DEFERRED"):
            if not (row := self._visible(id, owner)):
                return None
            return StoredResponse(row[0], bool(row[1]), row[2], self._part(id, "snapshot"))

    def read_log(self, id: str, owner: str, start: int, count: int) -> LogPage | None:
        sql = "SELECT data FROM parts WHERE id = ? AND name >= ? AND name < ? ORDER BY name"
        with self._transaction("DEFERRED"):
            if not (row := self._visible(id, owner)):
                return None
            return LogPage(
                [data for (data,) in self._run(sql, id, start, start + count)], bool(row[1])
            )

    def conversation(self, id: str, owner: str) -> list[Turn] | None:
        with self._transaction("DEFERRED"):
            if not self._visible(id, owner):
                return None
            turns = []
            while id:
                turns.append(Turn(self._part(id, "input"), self._part(id, "output")))
                (id,) = self._row("SELECT parent FROM turns WHERE id = ?", id)
            return turns[::-1]

    def delete(self, id: str, owner: str) -> bool:
        with self._transaction():
            if is_there := bool(self._visible(id, owner)):
                self._remove(id)
            return is_there

    def expire(self) -> None:
        sql = f"SELECT id FROM responses WHERE expires_at <= {_NOW} LIMIT {_EXPIRED_PER_CALL}"
        with self._transaction("DEFERRED"):
            expired = self._run(sql).fetchall()
        if expired:
            with self._transaction():
                for (id,) in expired:
                    self._remove(id)

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def _visible(self, id: str, owner: str) -> Any:
        sql = f"SELECT epoch, lease_until IS NOT NULL, entries FROM responses WHERE {_VISIBLE}"
        return self._row(sql, id, owner)

    def _put(self, id: str, parts: Mapping[str | int, bytes]) -> None:
        for name, data in parts.items():
            if data:
                self._run("INSERT INTO parts VALUES (?, ?, ?)", id, name, data)

    def _part(self, id: str, name: str) -> bytes:
        row = self._row("SELECT data FROM parts WHERE id = ? AND name = ?", id, name)
        return row[0] if row else b""

    def _make_room(self) -> None:
        """If that fails, the transaction is rolled back, and nothing has been evicted."""
        oldest = "SELECT id FROM responses WHERE expires_at IS NOT NULL ORDER BY expires_at LIMIT 1"
        while self._row("SELECT bytes FROM usage")[0] > self._settings.response_store_bytes:
            if not (row := self._row(oldest)):
                raise StoreFullError
            self._remove(row[0])

    def _remove(self, id: str) -> None:
        self._run("DELETE FROM responses WHERE id = ?", id)
        self._run("DELETE FROM parts WHERE id = ? AND name NOT IN ('input', 'output')", id)
        unused = (
            "SELECT parent FROM turns AS turn WHERE id = ? "
            "AND NOT EXISTS (SELECT 1 FROM responses WHERE id = turn.id) "
            "AND NOT EXISTS (SELECT 1 FROM turns WHERE parent = turn.id)"
        )
        while row := self._row(unused, id):
            self._run("DELETE FROM parts WHERE id = ?", id)
            self._run("DELETE FROM turns WHERE id = ?", id)
            (id,) = row

    def _run(self, sql: str, *values: object) -> sqlite3.Cursor:
        assert self._connection
        return self._connection.execute(sql, values)

    def _row(self, sql: str, *values: object) -> Any:
        return self._run(sql, *values).fetchone()

    @contextmanager
    def _transaction(self, mode: str = "IMMEDIATE") -> Iterator[None]:
        try:
            if self._connection and self._file != _identity(self._path):
                self.close()  # A cleaner of temp folders has deleted it.
            with self._connection or self._connect():
                self._run(f"BEGIN {mode}")
                yield
        except sqlite3.Error as error:
            raise ResponseStoreError(str(error)) from None
        except OSError as error:
            raise ResponseStoreError(error.strerror) from None

    def _connect(self) -> sqlite3.Connection:
        if not self._is_lasting:
            make_private_folder(self._path.parent)
        if not self._path.exists():  # To close a file would drop this process's locks on it.
            # SQLite gives its other files the mode of this one.
            os.close(os.open(self._path, os.O_CREAT | os.O_RDWR, 0o600))
        self._file = _identity(self._path)
        self._connection = connection = sqlite3.connect(
            self._path, TIMEOUT_S, isolation_level=None, check_same_thread=False
        )
        try:
            self._run(f"PRAGMA synchronous = {'FULL' if self._is_lasting else 'OFF'}")
            self._run("PRAGMA secure_delete = ON")
            self._run("PRAGMA journal_size_limit = 16777216")
            self._check_format(connection)
            self._run("PRAGMA journal_mode = WAL")
        except (sqlite3.Error, ResponseStoreError):
            self.close()
            raise
        return connection

    def _check_format(self, connection: sqlite3.Connection) -> None:
        is_empty = "SELECT NOT EXISTS (SELECT 1 FROM sqlite_master)"
        if self._row(is_empty)[0]:
            with connection:
                self._run("BEGIN IMMEDIATE")
                for statement in _SCHEMA if self._row(is_empty)[0] else ():
                    self._run(statement)
        if self._row("PRAGMA application_id")[0] != _APPLICATION_ID:
            raise ResponseStoreError("the file is another program's database")
        if (version := self._row("PRAGMA user_version")[0]) != FORMAT_VERSION:
            raise FormatVersionError(version)


def _identity(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except FileNotFoundError:
        return None
