from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from kvferry.config.bounds import NonNegativeInt, Text


@dataclass(frozen=True)
class LoadSettings:
    duration_s: Annotated[float, Meta(ge=1, le=1e7)] = 900.0
    """How long requests and faults go on. Starting, resting and stopping take about 30 s more."""

    seed: NonNegativeInt = 0
    """The seed of the requests and the faults. Their exact timing still varies."""

    rate: Annotated[float, Meta(ge=0.1, le=1000)] = 13.0
    """Requests a second, on average."""

    fault_gap_s: Annotated[float, Meta(ge=1, le=1e6)] = 3.5
    """The time between faults, on average."""


@dataclass(frozen=True)
class ClusterSettings:
    standalone: bool = False
    """Instead of `serve`, run two schedulers, at least two gateways and the instances as commands
    of their own, and disturb every role."""

    unit_size: Annotated[int, Meta(ge=1, le=8)] = 1
    """Instances in each unit. There are 3 to 5 units, or 4 with --standalone."""

    disaggregate: Literal["off", "static", "adaptive"] = "off"
    """As for `serve`."""

    policy: Text = "ferry"
    """As for `serve`, so it may be your own."""

    gateways: Annotated[int, Meta(ge=1, le=8)] = 1
    """With several, the scheduler has a process of its own, which is killed and frozen too."""
