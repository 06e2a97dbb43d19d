"""`serve --records`: live traffic as a trace."""

import logging
import secrets
from itertools import count

from kvferry.files.text import user_path
from kvferry.ledger.ledger import Ledger
from kvferry.protocol.errors import UsageError
from kvferry.protocol.keys import block_key
from kvferry.workloads.arrivals import HASH_BLOCK_TOKENS, Arrival
from kvferry.workloads.records import Record, encode, outcome_of

log = logging.getLogger(__name__)


class Recorder:
    """Writes in arrival order, so a record waits until all earlier requests have ended."""

    def __init__(self, file: str, policy: str, instances: int) -> None:
        self._policy = policy
        self._instances = instances
        self._origin: float | None = None
        self._unwritten: dict[str, Record | None] = {}
        # Without it, whoever read the file could confirm a guess at a prompt.
        self._secret = secrets.token_bytes(16)
        path = user_path(file)
        try:
            if path.is_file() and path.stat().st_size:
                names = (path.with_name(f"{path.name}.{number}") for number in count(1))
                kept = path.rename(next(name for name in names if not name.exists()))
                log.info("The earlier records are now in %s", kept)
            self._file = path.open("wb", buffering=0)
        except OSError as error:
            raise UsageError(f"Can't write --records {path}: {error.strerror}.") from None

    def opened(self, ledger: Ledger) -> None:
        self._unwritten[ledger.request.id] = None
        if self._origin is None:
            self._origin = ledger.arrival

    def ended(self, ledger: Ledger) -> None:
        request, arrival_s = ledger.request, ledger.arrival - (self._origin or 0)
        sizes = len(request.prompt), len(ledger.output)
        arrival = Arrival(arrival_s, *sizes, request.priority, self._hash_ids(ledger))
        record = Record.of(arrival, self._policy, self._instances, **outcome_of(ledger))
        self._unwritten[request.id] = record
        while self._unwritten and (oldest := self._unwritten[id := next(iter(self._unwritten))]):
            del self._unwritten[id]
            try:
                self._file.write(encode([oldest]))
            except OSError as error:
                log.warning("A record is lost: %s", error)

    def _hash_ids(self, ledger: Ledger) -> tuple[int, ...]:
        prompt, key, ids = ledger.request.prompt, self._secret + ledger.root, []
        for start in range(0, len(prompt), HASH_BLOCK_TOKENS):
            key = block_key(key, prompt[start : start + HASH_BLOCK_TOKENS])
            ids.append(int.from_bytes(key[:6]))  # exact as a double, for any reader of JSON
        return tuple(ids)
