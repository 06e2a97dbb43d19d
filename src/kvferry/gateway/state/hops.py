"""Where a request's time went, hop by hop. No two clocks are ever compared."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from struct import Struct

HOPS = (
    *("http", "tokenize", "scheduler", "queue", "dispatch", "fetch", "instance", "prefill"),
    *("engine_step", "output_queue", "detokenize", "stream"),
)

Figures = dict[str, float]

_MOST_KEPT = 128
_PAIR = Struct("ff")
pair = _PAIR.pack


class Hops:
    """What is timed for every token is appended in pairs, to touch as little memory as it can."""

    def __init__(self) -> None:
        self.samples = defaultdict[str, list[float]](list)
        self.attempts: list[bytearray] = []
        """For each delta: its `Run`'s way to the instance plus its own way back, and its step."""
        self.writes = bytearray()
        """For each: how long its token waited for it, and how long it took."""
        self._sealed: dict[str, Figures] | None = None

    def figures(self) -> dict[str, Figures]:
        """In milliseconds."""
        if self._sealed is not None:
            return self._sealed
        samples = defaultdict[str, list[float]](list, self.samples)
        samples["detokenize"], samples["stream"] = _unpair(self.writes)
        for trips, steps in map(_unpair, self.attempts):
            # As in NTP, the quickest round trip is taken to have been as long each way.
            way_out = max(0.0, min(trips) / 2)
            samples["dispatch"].append(way_out)
            samples["output_queue"] += [trip - way_out for trip in trips]
            samples["prefill"].append(steps[0])
            samples["engine_step"] += steps[1:]
        return {hop: _figures(samples[hop]) for hop in HOPS if samples[hop]}

    def seal(self) -> None:
        """It has all of its samples. If they are many, keep only the figures."""
        if sum(map(len, self.attempts)) > _MOST_KEPT * _PAIR.size:
            self._sealed, self.attempts, self.writes = self.figures(), [], bytearray()


def _unpair(pairs: bytearray) -> tuple[list[float], list[float]]:
    times = array("f", pairs).tolist()
    return times[::2], times[1::2]


def _figures(samples: Sequence[float]) -> Figures:
    ordered, count = sorted(samples), len(samples)
    seconds = {
        "mean": sum(ordered) / count,
        "p50": ordered[(count - 1) // 2],
        "p99": ordered[(count * 99 - 1) // 100],
        "min": ordered[0],
        "max": ordered[-1],
    }
    # Two clocks may run at slightly different rates.
    return {"count": count} | {name: round(max(0, s) * 1000, 3) for name, s in seconds.items()}
