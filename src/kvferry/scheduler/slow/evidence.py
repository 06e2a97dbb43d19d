"""Compares an instance's steps with those of its peers: the other units of its P/D role."""

import math
from collections import deque
from itertools import islice
from operator import attrgetter
from statistics import median_high, median_low
from typing import NamedTuple

from kvferry.protocol.costs import Costs, StepTimes

EVIDENCE_S = 10.0
"""An instance is acted on when every report has looked slow for this much time in steps."""
_MOST_PER_REPORT_S = 4.0
_LEAST_REPORTS = 3
"""So one long step, or a pause of its host, is never enough."""
_GAP_S = 60.0
"""Evidence is dropped after this long without more."""
_FRESH_S = EVIDENCE_S / 2
"""Older reports of peers may be from before all of them slowed down."""
_PEERS = 5
_REPORTS_KEPT = 6
_SHORTEST_STEP_S = 0.002
"""The time of a shorter step is mostly noise."""
_DOUBTFUL_STEP_S = 0.06
"""While no peer has measured anything, a longer decode step is a reason to have one measure."""
_JUMP = 1.5
"""A jump is a step time of this many times the bound that the instance's own reports give."""
_RECOVERED_SHARE = 0.75
"""An instance has recovered below this share of the factor, so that it doesn't flap."""


class Expected(NamedTuple):
    """What some work would take elsewhere."""

    most_s: float
    """An upper bound."""
    similar_s: float
    """What the most similar work took, which may have been less work."""
    quickest_s: float
    """What any work took at least."""

    @classmethod
    def of(cls, times: StepTimes, known: list[StepTimes]) -> "Expected":
        most_s, similar_s = min((one.most_s(times), one.step_s) for one in known)
        values = most_s, similar_s, min(one.step_s for one in known)
        return cls(*(max(value, _SHORTEST_STEP_S) for value in values))


class PeerSteps:
    """The latest reports of one kind of step, from the units that reported last."""

    def __init__(self) -> None:
        self._reports: dict[str, deque[tuple[float, StepTimes]]] = {}

    def add(self, unit: str, times: StepTimes, now: float) -> None:
        reports = self._reports[unit] = self._reports.pop(unit, deque(maxlen=_REPORTS_KEPT))
        reports.append((now, times))

    def forget(self, unit: str) -> None:
        self._reports.pop(unit, None)

    def expected(self, unit: str, times: StepTimes, since: float = -math.inf) -> Expected | None:
        """For the median of the peers of `unit`, by their reports since then."""
        peers = (reports for id, reports in reversed(self._reports.items()) if id != unit)
        each = [
            Expected.of(times, known)
            for reports in islice(peers, _PEERS)
            if (known := [one for at, one in reports if at >= since])
        ]
        return Expected(*map(median_high, zip(*each, strict=True))) if each else None


Peers = dict[bool, PeerSteps]
"""By whether the steps compute a prompt."""


class Evidence:
    """For how long one instance has looked slow.

    Its peers may never have done as much work in a step. Then long decode steps count only if they
    began with a jump that more work doesn't explain, or with its first reports.
    """

    def __init__(self, unit: str, factor: float) -> None:
        self.is_beyond_bound = False
        """Whether more work can't explain its last report."""
        self._unit = unit
        self._factor = factor
        self._own = deque[StepTimes](maxlen=_REPORTS_KEPT)
        """Its latest decode steps."""
        self._slow = deque[StepTimes](maxlen=_LEAST_REPORTS)
        self._slow_s = 0.0
        self._usual_s: float | None = None
        """What its decode steps took before they began to look slow."""
        self._looks_slow = False
        self._reported_at = -math.inf
        self._longest_s = 0.0

    @property
    def is_enough(self) -> bool:
        return self._slow_s >= EVIDENCE_S and len(self._slow) == _LEAST_REPORTS

    def add(
        self, report: list[StepTimes], peers: Peers, ranks: list["Evidence"], now: float
    ) -> None:
        """`ranks` are those of its unit, whose steps may wait for each other."""
        if now - self._reported_at > _GAP_S:
            self.clear()
        self._reported_at, self._longest_s = now, max(times.step_s for times in report)
        # Decode steps say more, as a stream engine's time for a prompt depends on its own cache.
        times = min(report, key=attrgetter("has_prefill"))
        expected = peers[times.has_prefill].expected(self._unit, times)
        ratio = times.step_s / expected.most_s if expected else 0.0
        self.is_beyond_bound = ratio >= self._factor
        self._looks_slow = (
            self.is_beyond_bound if times.has_prefill else self._judge_decode(times, expected)
        )
        if self._looks_slow and not any(rank._explains(times, now) for rank in ranks):
            self._slow.append(times)
            self._slow_s += min(sum(one.steps * one.step_s for one in report), _MOST_PER_REPORT_S)
        elif not times.has_prefill or (self._usual_s is None and 2 * ratio < self._factor):
            # Prompts differ so much that the bound for one is often loose.
            self.clear()

    def clear(self) -> None:
        self._slow.clear()
        self._slow_s, self._usual_s = 0.0, None

    def slowdown(self, peers: Peers, now: float) -> float:
        """At least how many times as long it takes as its peers do now, or 0 if that is unknown."""
        ratios = [
            times.step_s / expected.most_s
            for times in self._slow
            if (expected := peers[times.has_prefill].expected(self._unit, times, now - _FRESH_S))
        ]
        return median_low(ratios) if len(ratios) > _LEAST_REPORTS // 2 else 0.0

    def is_refuted(self, peers: Peers, now: float) -> bool:
        """Whether its peers have since taken about as long."""
        if not self._slow:
            return True
        times = self._slow[-1]
        expected = peers[times.has_prefill].expected(self._unit, times, now - _FRESH_S)
        return expected is not None and times.step_s < self._factor * expected.similar_s

    def is_normal(self, times: StepTimes, peers: Peers, costs: Costs) -> bool:
        """A trial is far less work than busy peers do, so their fitted costs count too."""
        if not (expected := peers[times.has_prefill].expected(self._unit, times)):
            return True
        fitted_s = max(costs.step_s(times), expected.quickest_s / 2)
        return times.step_s < _RECOVERED_SHARE * self._factor * min(expected.most_s, fitted_s)

    def _judge_decode(self, times: StepTimes, expected: Expected | None) -> bool:
        """Whether these steps look slow."""
        limit_s, usual_s = times.step_s / self._factor, self._usual_s
        if usual_s is None and len(self._own) < _LEAST_REPORTS:
            usual_s = _DOUBTFUL_STEP_S / self._factor
        elif usual_s is None:
            before = Expected.of(times, list(self._own))
            if self.is_beyond_bound or times.step_s > _JUMP * before.most_s:
                usual_s = before.quickest_s
        self._own.append(times)
        if usual_s is None or (expected.similar_s if expected else usual_s) > limit_s:
            return False
        self._usual_s = usual_s
        return True

    def _explains(self, times: StepTimes, now: float) -> bool:
        """Whether it has had enough work to keep another rank waiting for that long."""
        is_busy = now - self._reported_at < _FRESH_S and 2 * self._longest_s > times.step_s
        return is_busy and not self._looks_slow
