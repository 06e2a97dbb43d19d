from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from kvferry.protocol.bounds import NonNegativeInt, PositiveFloat, PositiveInt

LoadMetric = Literal["remaining_steps", "kv_blocks_ratio"]


@dataclass(frozen=True)
class SchedulerSettings:
    max_queued: NonNegativeInt = 4096
    """How many requests may wait for room. One more gets a 503."""

    drain_timeout_s: PositiveFloat = 30.0
    """How long a drain may take before its requests are sent back to the queue."""

    topk_random_dispatch: PositiveInt = 1
    """[baselines] Dispatch to one of the best k instances, at random."""

    dispatch_load_metric: LoadMetric = "remaining_steps"
    """[freeness, cache-aware, llumnix] How dispatch compares instances."""

    migration_load_metric: LoadMetric = "remaining_steps"
    """[llumnix] How migration compares instances."""

    migrate_out_threshold: Annotated[float, Meta(ge=-1e12, le=1e12)] | None = None
    """[llumnix] An instance sheds requests below this freeness (3), or above this ratio (1)."""

    enable_defrag: bool = True
    """[llumnix] For migration, count only the first of an instance's waiting requests."""

    pair_migration_policy: Literal["defrag", "balanced"] = "defrag"
    """[llumnix] balanced migrates only where that narrows the gap between the two instances."""

    request_migration_policy: Literal["sr", "lr", "lcr", "fcw", "fcwsr"] = "sr"
    """[llumnix] Send the shortest running request, the longest, the last come, the first waiting,
    or the first waiting and the shortest running."""
