"""A gateway's share of `serve --records`: it tells the supervisor of each request."""

from collections.abc import Callable

import msgspec

from kvferry.ledger.ledger import Ledger
from kvferry.protocol.keys import block_key
from kvferry.protocol.questions import Arrived, Question, Recorded
from kvferry.protocol.secret import Secret
from kvferry.workloads.arrivals import HASH_BLOCK_TOKENS, Arrival
from kvferry.workloads.records import Record, outcome_of


class Recorder:
    def __init__(
        self, tell: Callable[[Question], None], secret: Secret, policy: str, instances: int
    ) -> None:
        self._tell = tell
        self._secret = secret
        self._policy = policy
        self._instances = instances

    def opened(self, ledger: Ledger) -> None:
        self._tell(Arrived(ledger.request.id))

    def ended(self, ledger: Ledger) -> None:
        request = ledger.request
        sizes = len(request.prompt), len(ledger.output)
        arrival = Arrival(0.0, *sizes, request.priority, self._hash_ids(ledger))
        record = Record.of(arrival, self._policy, self._instances, **outcome_of(ledger))
        self._tell(Recorded(request.id, msgspec.json.encode(record)))

    def _hash_ids(self, ledger: Ledger) -> tuple[int, ...]:
        # Without the secret, whoever read the file could confirm a guess at a prompt.
        prompt, key, ids = ledger.request.prompt, self._secret.sign("records", ledger.root), []
        for start in range(0, len(prompt), HASH_BLOCK_TOKENS):
            key = block_key(key, prompt[start : start + HASH_BLOCK_TOKENS])
            ids.append(int.from_bytes(key[:6]))  # exact as a double, for any reader of JSON
        return tuple(ids)
