from dataclasses import dataclass

from kvferry.protocol.bounds import NonNegativeInt, PositiveFloat


@dataclass(frozen=True)
class SchedulerSettings:
    max_queued: NonNegativeInt = 4096
    """How many requests may wait for room. One more gets a 503."""

    drain_timeout_s: PositiveFloat = 30.0
    """How long a drain may take before its requests are sent back to the queue."""
