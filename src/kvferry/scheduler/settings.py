import re
from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from kvferry.config.bounds import NonNegativeInt, PositiveFloat, PositiveInt, Text
from kvferry.protocol.errors import UsageError
from kvferry.protocol.types import Reason

LoadMetric = Literal["remaining_steps", "kv_blocks_ratio"]


@dataclass(frozen=True)
class SchedulerSettings:
    max_queued: NonNegativeInt = 4096
    """How many requests may wait for free blocks. More get a 503."""

    drain_timeout_s: PositiveFloat = 30.0
    """How long a drain may take before its requests are sent back to the queue."""

    failover_timeout_s: PositiveFloat = 10.0
    """How long a broken unit's surviving instances are kept, so that requests can migrate off."""

    slow_factor: Annotated[float, Meta(ge=0, le=1000)] = 4.0
    """An instance whose steps take this many times as long as its peers' for the same work gets no
    requests until it recovers. At least 2, or 0 to turn this off."""

    disaggregate: Literal["off", "static", "adaptive"] = "off"
    """Prefill/decode disaggregation. static gives each unit one role. adaptive also lets units of
    one role take the other's work when those are full."""

    pd_ratio: Text = "1:1"
    """[disaggregate] The ratio of prefill units to decode units."""

    topk_random_dispatch: PositiveInt = 1
    """[baselines] Dispatch to one of the best k instances, at random."""

    dispatch_load_metric: LoadMetric = "remaining_steps"
    """[freeness, cache-aware, llumnix] How dispatch compares instances."""

    migration_load_metric: LoadMetric = "remaining_steps"
    """[llumnix] How migration compares instances."""

    migrate_out_threshold: Annotated[float, Meta(ge=-1e12, le=1e12)] | None = None
    """[llumnix] Requests migrate off an instance below this freeness (by default 3), or above this
    kv_blocks_ratio (by default 1)."""

    enable_defrag: bool = True
    """[llumnix] For migration, count only the first of an instance's waiting requests."""

    pair_migration_policy: Literal["defrag", "balanced"] = "defrag"
    """[llumnix] balanced migrates only where that narrows the gap between the two instances."""

    request_migration_policy: Literal["sr", "lr", "lcr", "fcw", "fcwsr"] = "sr"
    """[llumnix] Which request migrates: the shortest running (sr), the longest running (lr), the
    last to come (lcr), the first waiting (fcw), or both fcw and sr."""

    def __post_init__(self) -> None:
        if 0 < self.slow_factor < 2:
            raise UsageError(
                f"--slow-factor {self.slow_factor:g} would take noise for slowness. "
                "Give 2 or more, or 0 to turn it off."
            )

    @property
    def prefill_share(self) -> float:
        found = re.fullmatch(r"\s*(\d{1,6})\s*:\s*(\d{1,6})\s*", self.pd_ratio)
        if not found or not (int(found[1]) and int(found[2])):
            raise UsageError(
                f"--pd-ratio must be two whole numbers above 0, such as 1:3; not {self.pd_ratio!r}."
            )
        return int(found[1]) / (int(found[1]) + int(found[2]))

    def time_to_leave_s(self, reason: Reason) -> float:
        return self.failover_timeout_s if reason is Reason.FAILOVER else self.drain_timeout_s


@dataclass(frozen=True)
class UnitSettings:
    unit_size: PositiveInt = 1
    """How many instances form a unit. A unit's instances start, drain and restart together."""


@dataclass(frozen=True)
class SizeSettings(UnitSettings):
    min_instances: NonNegativeInt | None = None
    """The fewest instances to scale in to. By default --instances, or one unit. With 0, an idle
    model has no instance, and its next request waits for one to start."""

    max_instances: PositiveInt | None = None
    """The most instances to scale out to. Above --min-instances, it turns autoscaling on."""

    target_load: Annotated[float, Meta(ge=0.05, le=1)] = 0.8
    """[autoscaling] The share of the cluster's capacity to keep in use."""

    scale_in_delay_s: PositiveFloat | None = None
    """[autoscaling] How long a unit must be unneeded before it is removed. By default three times a
    unit's start-up time, and at least 30 s."""


@dataclass(frozen=True)
class PolicySettings:
    policy: Text = "ferry"
    """The scheduling policy: ferry, llumnix, freeness, cache-aware, least-requests, shortest-queue,
    round-robin, dynamo, llm-d, llm-d-affinity, sglang, or your own class as FILE.py:CLASS or
    MODULE:CLASS."""
