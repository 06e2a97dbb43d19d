from dataclasses import dataclass
from typing import Literal

from kvferry.config.bounds import NonNegativeFloat, Text


@dataclass(frozen=True)
class EventSettings:
    observe: bool = True
    """Collect events and per-request timings. Metrics, traces and the dashboard's charts need
    it."""


@dataclass(frozen=True)
class ObserveSettings(EventSettings):
    log_stats_s: NonNegativeFloat = 10.0
    """How often to log a line of statistics, while there is traffic. 0 turns it off."""

    otlp_traces_endpoint: Text | None = None
    """The URL of an OpenTelemetry collector, which gets each request's trace as OTLP over HTTP."""

    observer: tuple[str, ...] = ()
    """An observer of your own, as FILE.py:CLASS or MODULE:CLASS. Repeat it for more."""


@dataclass(frozen=True)
class LogSettings:
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least severe messages to log."""

    log_dir: Text | None = None
    """A folder for a rotating copy of the log."""


@dataclass(frozen=True)
class RecordSettings(LogSettings):
    records: Text | None = None
    """A file that gets a JSON line for each request, without its text. `simulate` can replay it."""
