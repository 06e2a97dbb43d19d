from dataclasses import dataclass

from kvferry.protocol.bounds import NonNegativeFloat, Text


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
