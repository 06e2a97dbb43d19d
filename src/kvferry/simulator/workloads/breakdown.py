"""A run's figures by model and by tenant."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from kvferry.observe.records import Record
from kvferry.simulator.workloads.figures import RunMetrics
from kvferry.simulator.workloads.settings import GoalSettings, Window

Grouping = Literal["model", "tenant"]
GROUPINGS: tuple[Grouping, ...] = "model", "tenant"

_MOST_ROWS = 30
"""Of one run. A trace may have thousands of tenants."""


@dataclass(frozen=True)
class Breakdown:
    grouping: Grouping
    runs: list[dict[str, RunMetrics]]
    """Each by name, with the most requests first."""

    @classmethod
    def all_of(
        cls, runs: list[list[Record]], goals: GoalSettings, window: Window | None
    ) -> Iterator["Breakdown"]:
        """One for each grouping that the records have."""
        for grouping in GROUPINGS:
            if any(getattr(record, grouping) for record in runs[0]):
                yield cls(grouping, [_by_name(run, grouping, goals, window) for run in runs])

    @property
    def headers(self) -> tuple[str, ...]:
        some = next(iter(self.runs[0].values()))
        return (self.grouping, *some.comparison_headers, "requests", "output tokens")

    def rows(self) -> Iterator[tuple[str, ...]]:
        for run in self.runs:
            for name, one in list(run.items())[:_MOST_ROWS]:
                printable = name if name.isprintable() else ascii(name)
                yield (printable, *one.comparison_row(), str(one.requests), str(one.output_tokens))


def _by_name(
    records: list[Record], grouping: Grouping, goals: GoalSettings, window: Window | None
) -> dict[str, RunMetrics]:
    groups = defaultdict[str, list[Record]](list)
    for record in records:
        groups[getattr(record, grouping) or "-"].append(record)
    start_s = window.start_s if window else 0
    return {
        name: RunMetrics.of(group, goals, window)
        for name, group in sorted(groups.items(), key=lambda item: (-len(item[1]), item[0]))
        if any(record.arrival_s >= start_s for record in group)
    }
