"""A report on some runs: one HTML file that loads nothing else."""

from collections.abc import Sequence
from html import escape

from kvferry.simulator.workloads.breakdown import Breakdown
from kvferry.simulator.workloads.charts import COLOURS, tail_chart, timeline
from kvferry.simulator.workloads.figures import RunMetrics
from kvferry.simulator.workloads.run import RunResult

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #212529 }
body { max-width: 1160px; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; width: 100% }
th, td { padding: .3em .6em; text-align: right; border-bottom: 1px solid #dee2e6 }
th:nth-child(2), td:nth-child(2) { text-align: left }
.tails { display: grid; grid-template-columns: repeat(auto-fit, minmax(300px, 1fr)); gap: 1em }
figure { margin: 1em 0 } figcaption { font-weight: 600 }
text { font-size: 11px; fill: #495057 } polyline { fill: none; stroke-width: 1.6 }
.grid { stroke: #e9ecef } .memory { fill: #a5d0f5 } .waiting { stroke: #d9480f; stroke-width: 3 }
.migration { stroke: #212529; stroke-width: .6; opacity: .3 } circle { fill: #212529 }
.absent { stroke: #e9ecef }
"""
_TAILS = {
    "ttft_s": "Time to first token",
    "worst_gap_s": "Worst gap between tokens",
    "latency_s": "Whole request",
}


def render_report(
    notes: list[str],
    runs: list[RunResult],
    figures: list[RunMetrics],
    breakdowns: Sequence[Breakdown] = (),
) -> str:
    head = "".join(f"<th>{header}</th>" for header in ("", *figures[0].comparison_headers))
    rows = "".join(
        f'<tr><td style="color: {COLOURS[index % len(COLOURS)]}">&#9679;</td>'
        + "".join(f"<td>{escape(cell)}</td>" for cell in one.comparison_row())
        + "</tr>"
        for index, one in enumerate(figures)
    )
    tails = "".join(
        tail_chart(title, [[getattr(r, field) for r in run.records if not r.error] for run in runs])
        for field, title in _TAILS.items()
    )
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width"><title>kvferry report</title>'
        f"<style>{_STYLE}</style><h1>kvferry report</h1>"
        + "".join(f"<p>{escape(note)}</p>" for note in notes)
        + f"<table><tr>{head}</tr>{rows}</table>"
        + "".join(map(_breakdown, breakdowns))
        + f'<h2>Latency by percentile</h2><div class="tails">{tails}</div>'
        + _timelines(runs, figures)
        + "</html>"
    )


def _breakdown(breakdown: Breakdown) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    rows = "".join(row(cells, "td") for cells in breakdown.rows())
    return f"<h2>By {breakdown.grouping}</h2><table>{row(breakdown.headers, 'th')}{rows}</table>"


def _timelines(runs: list[RunResult], figures: list[RunMetrics]) -> str:
    queued = [
        sample.queued + sum(sample.waiting.values()) for run in runs for sample in run.samples
    ]
    if not queued:
        return ""
    return (
        "<h2>Queue and memory over time</h2>"
        "<p>The line counts all waiting requests. Each row below it is an instance: "
        "blue is the share of its blocks that is held, and orange marks requests that wait on it. "
        "Grey is an instance that is down or starting. "
        "A migration is a stroke that ends in a dot on its destination.</p>"
    ) + "".join(
        timeline(f"{one.policy} on a cluster of {one.instances}", run, max(1, *queued))
        for run, one in zip(runs, figures, strict=True)
    )
