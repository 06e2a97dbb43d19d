"""Running a benchmark's rounds, and printing its results."""

import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from statistics import median
from typing import Any, TypeVar

from rich.console import RenderableType

from kvferry.cli.results import print_json
from kvferry.cli.tables import console

T = TypeVar("T")

Round = dict[str, float]
"""Each contender's figure. Ratios are taken within a round, since a machine's speed drifts."""


@dataclass(frozen=True)
class OutputSettings:
    json: bool = False
    """Print the results as JSON, not as tables."""


def report(as_json: bool, figures: Any, text: Iterable[RenderableType]) -> None:
    if as_json:
        print_json(figures)
    else:
        console.print(*text, sep="\n")


async def take_turns(
    contenders: Mapping[str, T],
    turn: Callable[[T], Awaitable[float]],
    rounds: int,
    *,
    alternate: bool = True,
) -> list[Round]:
    """With `alternate`, the first round and every second one after it run in reverse order."""
    names = list(contenders)
    orders = (names[::-1] if alternate and number % 2 == 0 else names for number in range(rounds))
    return [{name: await turn(contenders[name]) for name in order} for order in orders]


def medians(rounds: list[Round], names: Iterable[str]) -> Round:
    return {name: median(one[name] for one in rounds) for name in names}


async def timed(work: Awaitable[object]) -> float:
    began = time.perf_counter()
    await work
    return time.perf_counter() - began
