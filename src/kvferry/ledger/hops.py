"""Where a request's time went, hop by hop. No two clocks are ever compared."""

from array import array
from collections import defaultdict
from collections.abc import Sequence

HOPS = (
    *("http", "tokenize", "scheduler", "queue", "dispatch", "fetch", "instance", "prefill"),
    *("engine_step", "output_queue", "detokenize", "stream"),
)

Figures = dict[str, float]

_MOST_KEPT = 128


def _samples() -> "array[float]":
    return array("f")


class Hops:
    def __init__(self) -> None:
        self.samples = defaultdict[str, "array[float]"](_samples)
        self.trips = defaultdict[int, "array[float]"](_samples)
        """By attempt, for each token: its `Run`'s way to the instance, plus its own way back."""
        self._sealed: dict[str, Figures] | None = None

    def figures(self) -> dict[str, Figures]:
        """In milliseconds."""
        if self._sealed is not None:
            return self._sealed
        # As in NTP, the quickest round trip is taken to have been as long each way.
        ways_out = [max(0.0, min(trips) / 2) for trips in self.trips.values()]
        pairs = zip(ways_out, self.trips.values(), strict=True)
        ways_back = [trip - way_out for way_out, trips in pairs for trip in trips]
        samples: dict[str, Sequence[float]] = {"dispatch": ways_out, "output_queue": ways_back}
        samples.update(self.samples)
        return {hop: _figures(samples[hop]) for hop in HOPS if samples.get(hop)}

    def seal(self) -> None:
        """It has all of its samples. If they are many, keep only the figures."""
        if max(map(len, self.samples.values())) > _MOST_KEPT:
            self._sealed = self.figures()
            self.samples.clear()
            self.trips.clear()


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
