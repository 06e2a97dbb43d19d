"""The requests of a soak, from its seed."""

from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from typing import Any

_WORDS = (
    *("ferry", "harbour", "tide", "rope", "deck", "the", "a", "of", "and", "crosses", "waits"),
    *("north", "slowly", "cargo", "bell", "fog", "1887", "naïve", "港", "⛴"),
)
_STOPS = "tion", "s t", "e s", "ing c", "ly", "ed p"
"""Stop strings that turn up in made-up text, and some only across two tokens."""
_PREFIXES = 6
_BURST = 40
_BURST_SHARE = 0.25
"""The share of requests that come in bursts. They queue, however fast the machine is."""
_FINISHED_KEPT = 4096
_FILLER_CHOICES = 16


@dataclass(frozen=True)
class PlannedRequest:
    """A request, and what its client does."""

    gap_s: float
    """The time since the previous request."""
    body: dict[str, Any]
    patience_s: float | None = None
    """The client leaves if it has had no token by then."""
    leaves_after_tokens: int | None = None

    @property
    def route(self) -> str:
        return "/v1/chat/completions" if "messages" in self.body else "/v1/completions"

    def undisturbed(self) -> "PlannedRequest":
        """The same request, without what mustn't change its answer."""
        left_out = "stream", "priority", "cache_salt"
        return PlannedRequest(0.0, {k: v for k, v in self.body.items() if k not in left_out})


def requests(seed: int, rate: float) -> Iterator[PlannedRequest]:
    """Endless requests, at `rate` a second on average."""
    random = Random(f"orders {seed}")
    prefixes = [_text(random, random.randint(30, 120)) for _ in range(_PREFIXES)]
    steady = round(_BURST / _BURST_SHARE) - _BURST
    while True:
        for _ in range(steady):
            yield _request(random, prefixes, random.expovariate(rate * (1 - _BURST_SHARE)), 0.04)
        for _ in range(_BURST):
            yield _request(random, prefixes, 0.0, 0.15)


def fillers(gateways: int) -> list[PlannedRequest]:
    """Enough short choices to fill each gateway's list of finished requests, however they fall."""
    count = round(1.25 * gateways * _FINISHED_KEPT / _FILLER_CHOICES)
    body = {"n": _FILLER_CHOICES, "max_tokens": 6, "temperature": 1, "return_token_ids": True}
    return [PlannedRequest(0.0, body | {"prompt": f"Filler {i}", "seed": i}) for i in range(count)]


def fillers_left(choices: int, gateways: int) -> int:
    """The fillers still in each gateway's list, once `choices` others have ended in all."""
    return max(0, _FINISHED_KEPT - choices // gateways)


def _request(
    random: Random, prefixes: list[str], gap_s: float, impatient_share: float
) -> PlannedRequest:
    body = _body(random, prefixes)
    if random.random() < impatient_share:
        return PlannedRequest(gap_s, body, patience_s=random.uniform(0.02, 0.6))
    if body["stream"] and random.random() < 0.06:
        tokens = random.randint(1, body["max_tokens"])
        return PlannedRequest(gap_s, body, leaves_after_tokens=tokens)
    return PlannedRequest(gap_s, body)


def _body(random: Random, prefixes: list[str]) -> dict[str, Any]:
    def sometimes(share: float, **fields: Any) -> dict[str, Any]:
        return fields if random.random() < share else {}

    prefix = random.choice(prefixes) if random.random() < 0.5 else ""
    own = _text(random, random.randint(1, 200 if random.random() < 0.15 else 40))
    system = [{"role": "system", "content": prefix}] if prefix else []
    chat = {"messages": [*system, {"role": "user", "content": own}]}
    return {
        **(sometimes(0.5, **chat) or {"prompt": f"{prefix} {own}"}),
        "max_tokens": random.randint(1, 240 if random.random() < 0.12 else 64),
        "stream": random.random() < 0.7,
        "return_token_ids": True,
        "temperature": 0,
        **sometimes(0.5, temperature=0.8, seed=random.getrandbits(31)),
        **sometimes(0.2, stop=random.sample(_STOPS, 2)),
        **sometimes(0.1, n=random.randint(2, 3)),
        **sometimes(0.2, priority=random.choice((-1, 1))),
        **sometimes(0.05, cache_salt=f"{random.getrandbits(32):x}"),
    }


def _text(random: Random, words: int) -> str:
    return " ".join(random.choices(_WORDS, k=words))
