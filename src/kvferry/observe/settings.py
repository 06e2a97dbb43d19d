from dataclasses import dataclass
from typing import Literal

from kvferry.config.bounds import NonNegativeFloat, Text


@dataclass(frozen=True)
class ObserveSettings:
    observe: bool = True
    """Report events and time each request's hops. Metrics, traces and charts all need it."""

    log_stats_s: NonNegativeFloat = 10.0
    """How often to log a line of figures, while there is traffic. 0 is never."""

    otlp_traces_endpoint: Text | None = None
    """The URL of an OpenTelemetry collector, for a trace of each request, as OTLP over HTTP."""

    observer: tuple[str, ...] = ()
    """An observer of your own, as FILE.py:CLASS or MODULE:CLASS. Repeat it for more."""


@dataclass(frozen=True)
class LogSettings:
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least severe messages to log."""

    log_dir: Text | None = None
    """A folder for a copy of the log, which rotates."""

    records: Text | None = None
    """A file for a JSON line about each request, without its text, which `simulate` can replay."""
