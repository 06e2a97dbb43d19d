from dataclasses import dataclass

from kvferry.config.bounds import PositiveFloat


@dataclass(frozen=True)
class InstanceSettings:
    step_timeout_s: PositiveFloat = 120.0
    """How long a step may take before its engine counts as stuck and is replaced."""
