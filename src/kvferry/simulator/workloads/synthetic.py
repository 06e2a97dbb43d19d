"""Workloads with Poisson arrivals, and lengths that are log-linear between given quantiles."""

from bisect import bisect_right
from collections.abc import Callable
from random import Random

from kvferry.observe.records import Arrival
from kvferry.protocol.errors import UsageError

_QUANTILES = (0, 0.5, 0.8, 0.95, 0.99, 1)

# These approximate the long-tailed distributions of Llumnix's artifact.
_TAILS = {
    "S": (2, 35, 103, 412, 1682, 6000),
    "M": (2, 30, 163, 1285, 4576, 6000),
    "L": (2, 54, 596, 3127, 5262, 6000),
}
_SHAPES = {
    "chat": ((4, 74, 348, 1484, 3388, 6000), (150, 487, 781, 988, 1234, 2000)),
    "rag": ((200, 582, 1427, 2345, 3549, 6000), (60, 243, 434, 669, 964, 2000)),
    **{
        f"{p}-{o}": (prompt, output) for p, prompt in _TAILS.items() for o, output in _TAILS.items()
    },
}


def generate(
    name: str, rate: float, count: int, seed: int, swing: Callable[[float], float] = lambda _: 1
) -> list[Arrival]:
    """A seed gives the same requests at any rate. `swing(time_s)` multiplies the rate."""
    shape = _SHAPES.get(name.lower()) or _SHAPES.get(name.upper())
    if not shape:
        raise UsageError(f"--workload must be one of {', '.join(_SHAPES)}; not {name!r}.")
    random, arrivals, time_s = Random(seed), [], 0.0
    for _ in range(count):
        time_s += random.expovariate(rate * swing(time_s))
        prompt, output = (_length(lengths, random.random()) for lengths in shape)
        arrivals.append(Arrival(round(time_s, 6), prompt, output))
    return arrivals


def cycle(factors: list[float], period_s: float) -> Callable[[float], float]:
    """Interpolate linearly from each factor to the next, and back to the first, every period."""

    def factor(time_s: float) -> float:
        index, share = divmod(time_s / period_s * len(factors), 1)
        before, after = (factors[(int(index) + step) % len(factors)] for step in (0, 1))
        return before + (after - before) * share

    return factor


def _length(lengths: tuple[int, ...], quantile: float) -> int:
    upper = bisect_right(_QUANTILES, quantile)
    low, high = _QUANTILES[upper - 1 : upper + 1]
    growth: float = (lengths[upper] / lengths[upper - 1]) ** ((quantile - low) / (high - low))
    return round(lengths[upper - 1] * growth)
