from dataclasses import dataclass, replace

from kvferry.config.bounds import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, Text
from kvferry.config.files import user_path
from kvferry.config.values import Value
from kvferry.observe.records import Arrival
from kvferry.protocol.errors import UsageError, counted
from kvferry.simulator.workloads.session_files import read_sessions
from kvferry.simulator.workloads.sessions import SessionWorkload, sessions_within
from kvferry.simulator.workloads.synthetic import cycle, generate
from kvferry.simulator.workloads.traces import read_trace

_SYNTHETIC_REQUESTS = 1000


@dataclass(frozen=True)
class Window:
    """The part of a run that its figures are about."""

    start_s: float
    end_s: float


@dataclass(frozen=True)
class WorkloadSettings:
    trace: Text | None = None
    """A trace in Azure's, Mooncake's, BurstGPT's, Qwen-Bailian's, Vidur's or kvferry's format, as
    CSV or JSON Lines, gzipped or not. With --sessions, a folder of agent sessions."""

    workload: Text | None = None
    """A synthetic workload: chat, rag, or prompt and output lengths from S, M and L, such as
    M-M."""

    rate: PositiveFloat | None = None
    """The synthetic workload's requests per second."""

    swing: Text | None = None
    """Comma-separated factors that vary the rate over time. 1,4 rises fourfold and falls back."""

    swing_period_s: PositiveFloat = 3600.0
    """How long the rate takes to go through those factors, evenly, and back to the first."""

    requests: PositiveInt | None = None
    """How many requests to run. By default the whole trace, or 1000 of a synthetic workload."""

    speed: PositiveFloat = 1.0
    """Make requests arrive this many times as fast."""

    seed: NonNegativeInt = 1
    """The same seed gives the same workload."""

    sessions: PositiveInt | None = None
    """How many sessions from the --trace folder to keep going. One that ends is replaced."""

    duration_s: PositiveFloat | None = None
    """How long the sessions' turns keep arriving. Those that have arrived then finish."""

    max_think_s: NonNegativeFloat = 60.0
    """The longest pause between the end of a session's turn and the arrival of its next."""

    warmup_s: NonNegativeFloat = 0.0
    """The figures leave out the sessions' turns that arrive before this time."""

    @property
    def window(self) -> Window | None:
        return Window(self.warmup_s, self.duration_s) if self.duration_s else None

    @property
    def has_sessions(self) -> bool:
        is_folder = bool(self.trace and user_path(self.trace).is_dir())
        return is_folder or bool(self.sessions or self.duration_s or self.warmup_s)

    def describe(self, requests: int) -> str:
        if self.sessions:
            return f"{counted(self.sessions, 'session')} at once for {self.duration_s:g} s"
        return counted(requests, "request")

    def session_workload(self, context: int | None) -> SessionWorkload:
        """Leaves out the sessions that have a turn of more than `context` tokens."""
        if not (self.trace and self.sessions and self.duration_s):
            raise UsageError(
                "Sessions need all of --trace FOLDER, --sessions N and --duration-s T."
            )
        given = {
            "--workload": self.workload,
            "--rate": self.rate,
            "--swing": self.swing,
            "--requests": self.requests,
            "--speed": self.speed != 1,
        }
        if flag := next((flag for flag, value in given.items() if value), None):
            raise UsageError(
                f"{flag} isn't for sessions. --sessions, --duration-s and --max-think-s set "
                "their load."
            )
        if self.warmup_s >= self.duration_s:
            raise UsageError("--warmup-s must be less than --duration-s.")
        fitting = sessions_within(read_sessions(user_path(self.trace)), context)
        return SessionWorkload(fitting, self.sessions, self.duration_s, self.max_think_s, self.seed)

    def arrivals(self) -> list[Arrival]:
        if bool(self.trace) == bool(self.workload):
            raise UsageError("Give either --trace FILE, or --workload NAME with --rate R.")
        if self.trace and (flag := "--rate" if self.rate else self.swing and "--swing"):
            raise UsageError(f"{flag} is for a --workload. Change a trace's pace with --speed.")
        if self.trace:
            arrivals = _read_open_loop(self.trace)[: self.requests]
        elif self.workload and self.rate:
            count = self.requests or _SYNTHETIC_REQUESTS
            factors = (self.swing or "1").split(",")
            parsed = [Value(factor.strip(), "--swing").parse(PositiveFloat) for factor in factors]
            swing = cycle(parsed, self.swing_period_s)
            arrivals = generate(self.workload, self.rate, count, self.seed, swing)
        else:
            raise UsageError("--workload needs a --rate, in requests a second.")
        return [replace(arrival, arrival_s=arrival.arrival_s / self.speed) for arrival in arrivals]


def _read_open_loop(trace: str) -> list[Arrival]:
    try:
        return read_trace(user_path(trace))
    except UsageError as error:
        if not trace.lower().endswith((".json", ".json.gz")):
            raise
        hint = "If it is an agent session, add --sessions N and --duration-s T."
        raise UsageError(f"{error} {hint}") from None


@dataclass(frozen=True)
class GoalSettings:
    slo_ttft_s: PositiveFloat = 2.0
    """A good request gets its first token within this time."""

    slo_gap_s: PositiveFloat = 2.0
    """A good request never waits longer than this between two tokens."""

    def describe(self) -> str:
        return (
            f"A good request has its first token within {self.slo_ttft_s:g} s, "
            f"and no gap over {self.slo_gap_s:g} s."
        )


@dataclass(frozen=True)
class ResultSettings:
    records: Text | None = None
    """A file for a JSON line about each request of each run. Only the flag sets this."""

    report: Text | None = None
    """A file for an HTML report."""

    json: bool = False
    """Print the results as JSON, not as a table."""
