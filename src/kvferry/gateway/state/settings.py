from dataclasses import dataclass

from kvferry.config.bounds import PositiveFloat


@dataclass(frozen=True)
class RequestSettings:
    queue_timeout_s: PositiveFloat = 300.0
    """How long a request may queue before its first token, or while no instance is ready."""

    migration_timeout_s: PositiveFloat = 10.0
    """How long copying a request's blocks may take before its migration is aborted."""

    enable_prefix_caching: bool = True
    """Let requests reuse the blocks of earlier ones with the same prefix."""
