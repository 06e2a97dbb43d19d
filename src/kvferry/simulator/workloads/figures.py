"""The figures by which runs are compared."""

from dataclasses import dataclass

import numpy as np

from kvferry.observe.records import Record
from kvferry.simulator.workloads.settings import GoalSettings

GOOD_SHARE = 0.95
"""A run meets the latency goals if this share of its requests does."""

COMPARISON_HEADERS = (
    *("policy", "instances", "good", "mean TTFT", "p99 TTFT", "p99 gap", "mean latency"),
    *("cached", "migrated", "preempted", "errors"),
)


@dataclass(frozen=True)
class Spread:
    mean: float
    p25: float
    p50: float
    p75: float
    p95: float
    p99: float

    @classmethod
    def of(cls, values: list[float]) -> "Spread | None":
        if not values:
            return None
        percentiles = np.percentile(values, (25, 50, 75, 95, 99))
        return cls(float(np.mean(values)), *map(float, percentiles))


@dataclass(frozen=True)
class RunMetrics:
    """Times leave out the requests that failed; `good` counts those against the run."""

    policy: str | None
    instances: int | None
    requests: int
    errors: int
    good: float
    ttft_s: Spread | None
    long_ttft_s: Spread | None
    """The time to first token of the tenth of requests with the longest prompts."""
    token_s: Spread | None
    worst_gap_s: Spread | None
    latency_s: Spread | None
    cached: float
    migrations: int
    preemptions: int

    @classmethod
    def of(cls, records: list[Record], goals: GoalSettings) -> "RunMetrics":
        served = sorted((r for r in records if not r.error), key=lambda r: r.prompt_tokens)
        ttfts = [r.ttft_s or 0.0 for r in served]
        gaps = [r.worst_gap_s or 0.0 for r in served]
        latencies = [r.latency_s or 0.0 for r in served]
        per_token = [
            (latency - ttft) / (record.output_tokens - 1)
            for record, ttft, latency in zip(served, ttfts, latencies, strict=True)
            if record.output_tokens > 1
        ]
        good = sum(
            t <= goals.slo_ttft_s and g <= goals.slo_gap_s for t, g in zip(ttfts, gaps, strict=True)
        )
        return cls(
            policy=records[0].policy,
            instances=records[0].instances,
            requests=len(records),
            errors=len(records) - len(served),
            good=good / len(records),
            ttft_s=Spread.of(ttfts),
            long_ttft_s=Spread.of(ttfts[len(ttfts) * 9 // 10 :]),
            token_s=Spread.of(per_token),
            worst_gap_s=Spread.of(gaps),
            latency_s=Spread.of(latencies),
            cached=sum(r.cached_tokens for r in served)
            / (sum(r.prompt_tokens for r in served) or 1),
            migrations=sum(record.migrations for record in records),
            preemptions=sum(record.preemptions for record in records),
        )

    def comparison_row(self) -> tuple[str, ...]:
        """The cells that go under `COMPARISON_HEADERS`."""
        ttft, gap, latency = self.ttft_s, self.worst_gap_s, self.latency_s
        times = (ttft and ttft.mean, ttft and ttft.p99, gap and gap.p99, latency and latency.mean)
        return (
            self.policy or "-",
            str(self.instances or "-"),
            f"{self.good:.1%}",
            *("-" if seconds is None else f"{seconds:.2f} s" for seconds in times),
            f"{self.cached:.0%}",
            *map(str, (self.migrations, self.preemptions, self.errors)),
        )
