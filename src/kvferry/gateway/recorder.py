"""A gateway's part of --records: it reports each request to whoever writes the file."""

from collections.abc import Callable
from typing import Any

import msgspec

from kvferry.gateway.state.attempts import prompt_tiers
from kvferry.gateway.state.request_state import RequestState
from kvferry.observe.records import HASH_BLOCK_TOKENS, MIGRATION_REASONS, Arrival, Record
from kvferry.protocol.block_hashes import hash_block
from kvferry.protocol.control import Arrived, Recorded
from kvferry.protocol.errors import Failure
from kvferry.rpc.auth import Secret


class Recorder:
    def __init__(
        self,
        notify: Callable[[Arrived | Recorded], None],
        secret: Secret,
        policy: str,
        instances: int,
    ) -> None:
        self._notify = notify
        self._secret = secret
        self._policy = policy
        self._instances = instances

    def opened(self, state: RequestState) -> None:
        self._notify(Arrived(state.request.id))

    def ended(self, state: RequestState, has_several_models: bool) -> None:
        request = state.request
        sizes = len(request.prompt), len(state.output)
        model = request.model if has_several_models or request.adapter else None
        tenant = request.tenant.name if request.tenant else None
        hash_ids = self._hash_ids(state)
        arrival = Arrival(0.0, *sizes, request.priority, hash_ids, model=model, tenant=tenant)
        record = Record.of(arrival, self._policy, self._instances, **outcome_of(state))
        self._notify(Recorded(request.id, msgspec.json.encode(record)))

    def _hash_ids(self, state: RequestState) -> tuple[int, ...]:
        # Without the secret, whoever read the file could confirm a guess at a prompt.
        prompt, block_hash, ids = state.request.prompt, self._secret.sign("records", state.root), []
        for start in range(0, len(prompt), HASH_BLOCK_TOKENS):
            block_hash = hash_block(block_hash, prompt[start : start + HASH_BLOCK_TOKENS])
            ids.append(int.from_bytes(block_hash[:6]))  # exact as a double, for any reader of JSON
        return tuple(ids)


def outcome_of(state: RequestState) -> dict[str, Any]:
    """The fields of a record that come from an ended request's state."""
    outcome: dict[str, Any] = {
        "cached_tokens": state.cached_tokens,
        "tiers": prompt_tiers(state.attempts),
        "migrations": sum(attempt.reason in MIGRATION_REASONS for attempt in state.attempts),
        "preemptions": state.preemptions,
        "error": state.end.gist if isinstance(state.end, Failure) else None,
    }
    if state.first_token_at is not None and state.last_token_at is not None:
        outcome["ttft_s"] = state.first_token_at - state.arrival
        outcome["latency_s"] = state.last_token_at - state.arrival
        outcome["worst_gap_s"] = state.worst_gap_s
    return outcome
