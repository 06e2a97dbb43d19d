"""The report's charts, as inline SVG."""

import math
from collections.abc import Iterable
from html import escape
from itertools import pairwise

import numpy as np

from kvferry.simulator.workloads.run import RunResult

COLOURS = ("#0b6bcb", "#d9480f", "#2b8a3e", "#9c36b5", "#b08900", "#0c8599", "#c2255c", "#495057")

_LEFT, _BOTTOM = 46, 24
_MAX_MIGRATIONS_DRAWN = 400
_TAIL_DECADES = 3


def tail_chart(title: str, series: list[list[float]]) -> str:
    """Each run's percentiles, on axes that give the tail most of the space."""
    width, height = 360, 230
    values = [max(value, 1e-3) for one in series for value in one] or [1.0]
    low = math.floor(math.log10(min(values)))
    high = max(low + 1, math.ceil(math.log10(max(values))))

    def x(decades: float) -> float:
        return _LEFT + (width - _LEFT - 20) * decades / _TAIL_DECADES

    def y(seconds: float) -> float:
        share = (math.log10(max(seconds, 1e-3)) - low) / (high - low)
        return (height - _BOTTOM) - (height - _BOTTOM - 8) * share

    parts = []
    for power in range(low, high + 1):
        level = y(10.0**power)
        parts += [
            _grid(x(0), level, x(3), level),
            _label(_LEFT - 4, level + 4, f"{10.0**power:g} s", "end"),
        ]
    for decades, name in ((math.log10(2), "p50"), (1, "p90"), (2, "p99"), (3, "p99.9")):
        parts += [
            _grid(x(decades), 8, x(decades), height - _BOTTOM),
            _label(x(decades), height - 8, name),
        ]
    steps = np.linspace(0, _TAIL_DECADES, 120)
    for index, one in enumerate(series):
        if one:
            points = zip(map(x, steps), map(y, np.quantile(one, 1 - 10.0**-steps)), strict=True)
            parts.append(_line(points, COLOURS[index % len(COLOURS)]))
    return _figure(title, width, height, parts)


def timeline(title: str, run: RunResult, most_queued: int) -> str:
    """The queue over time, above a row for each instance's memory."""
    width, queue_height = 1120, 70
    indexes = (max(sample.held, default=0) for sample in run.samples)
    instances = 1 + max(*indexes, 0, *(max(c.source, c.destination) for c in run.migrations), 0)
    row = max(2.0, min(22.0, 260 / instances))
    top, end_s = queue_height + 14, run.samples[-1].time_s or 1.0
    bottom = top + instances * row

    def x(time_s: float) -> float:
        return _LEFT + (width - _LEFT - 24) * min(1.0, time_s / end_s)

    def y(queued: int) -> float:
        return queue_height - (queue_height - 8) * queued / most_queued

    parts = [
        _grid(x(0), queue_height, x(end_s), queue_height),
        _label(_LEFT - 4, 12, str(most_queued), "end"),
        _label(_LEFT - 4, queue_height, "queue", "end"),
        _line(
            ((x(s.time_s), y(s.queued + sum(s.waiting.values()))) for s in run.samples), "#d9480f"
        ),
        *(_label(x(end_s * n / 5), bottom + 16, f"{end_s * n / 5:.3g} s") for n in range(6)),
    ]
    for index in range(instances):
        level = top + index * row
        if row >= 10:
            parts.append(_label(_LEFT - 4, level + row * 0.7, f"i{index}", "end"))
        memory = [
            (x(s.time_s), level + row - (row - 1) * s.held.get(index, 0)) for s in run.samples
        ]
        outline = [(x(0), level + row), *memory, (x(end_s), level + row)]
        parts.append(f'<polygon class="memory" points="{_points(outline)}"/>')
        waits = "".join(
            f"M{x(sample.time_s):.1f} {level + row - 1.5:.1f}H{x(after.time_s):.1f}"
            for sample, after in pairwise(run.samples)
            if sample.waiting.get(index)
        )
        parts.append(f'<path class="waiting" d="{waits}"/>')
        absences = "".join(
            f"M{x(sample.time_s):.1f} {level + row / 2:.1f}H{x(after.time_s):.1f}"
            for sample, after in pairwise(run.samples)
            if index not in sample.held
        )
        parts.append(f'<path class="absent" stroke-width="{row:.1f}" d="{absences}"/>')
    every = math.ceil(len(run.migrations) / _MAX_MIGRATIONS_DRAWN) or 1
    for mark in run.migrations[::every]:
        at = x(mark.time_s)
        start, end = (top + (i + 0.5) * row for i in (mark.source, mark.destination))
        parts.append(f'<path class="migration" d="M{at:.1f} {start:.1f}V{end:.1f}"/>')
        parts.append(f'<circle cx="{at:.1f}" cy="{end:.1f}" r="1.5"/>')
    note = f" (1 migration in {every} is drawn)" if every > 1 else ""
    return _figure(title + note, width, bottom + _BOTTOM, parts)


def _figure(title: str, width: float, height: float, parts: list[str]) -> str:
    return (
        f"<figure><figcaption>{escape(title)}</figcaption>"
        f'<svg role="img" viewBox="0 0 {width} {height:.0f}">{"".join(parts)}</svg></figure>'
    )


def _points(points: Iterable[tuple[float, float]]) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in points)


def _line(points: Iterable[tuple[float, float]], colour: str) -> str:
    return f'<polyline stroke="{colour}" points="{_points(points)}"/>'


def _grid(x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<path class="grid" d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}"/>'


def _label(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text}</text>'
