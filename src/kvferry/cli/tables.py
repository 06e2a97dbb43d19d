"""Tables for the terminal."""

import sys
from collections.abc import Iterable
from typing import Any

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table

# In a pipe nothing is wrapped or cut, so that ids can be picked out.
console = Console(
    markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 200
)


def table(headers: Iterable[str], rows: Iterable[Iterable[Any]]) -> Table:
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        result.add_column(header, justify="right" if index else "left", overflow="fold")
    for row in rows:
        result.add_row(*("-" if cell is None else str(cell) for cell in row))
    return result


def attempts_table(request: dict[str, Any]) -> Table:
    return table(
        ("instance", "reason", "from token", "reused", "computed", "fetched", "pause"),
        (
            (
                *(a["instance"], a["reason"], a["first_index"], a["reused_tokens"]),
                *(a["computed_tokens"], f"{a['fetched_bytes'] / 1e6:.1f} MB"),
                None if a["pause_ms"] is None else f"{a['pause_ms']:.0f} ms",
            )
            for a in request["attempts"]
        ),
    )


def status_tables(cluster: Any, live: list[Any]) -> RenderableType:
    instances = table(
        (
            "instance",
            "unit",
            "role",
            "state",
            "node",
            "device",
            "pid",
            "running",
            "waiting",
            "held",
            "cached",
            "blocks",
        ),
        (
            (
                *(i["id"], i["unit"], i["role"], i["state"]),
                *(i["node"], ",".join(i["devices"]), i["pid"], i["running"]),
                *(i["waiting"], i["blocks_held"], i["blocks_cached"], i["blocks_total"]),
            )
            for i in cluster["instances"]
        ),
    )
    parts: list[RenderableType] = [instances]
    if len(cluster["gateways"]) > 1 or cluster["standby_schedulers"]:
        rows = (
            (one["id"], one["state"], one["node"], one["pid"], one.get("url"))
            for one in (cluster["scheduler"], *cluster["standby_schedulers"], *cluster["gateways"])
        )
        parts += ["", table(("scheduler, gateways", "state", "node", "pid", "url"), rows)]
    parts += [
        f"\n{i['id']} waits: {i['waits_for']}." for i in cluster["instances"] if i["waits_for"]
    ]
    parts += [
        f"\n{i['id']} recomputes a request that moves, as {reason}."
        for i in cluster["instances"]
        if (reason := i.get("recompute_reason"))  # An older server has no such field.
    ]
    if cluster["cordons"]:
        parts.append(f"\n{cordons_line(cluster)}")
    requests = table(
        ("request", "instance", "prompt", "output", "attempts"),
        (
            (r["id"], r["instance"], r["prompt_tokens"], r["output_tokens"], len(r["attempts"]))
            for r in live
        ),
    )
    parts.append(f"\n{len(live)} live requests, {cluster['queued']} of them queued")
    return Group(*parts, *([requests] if live else []))


def trace_tables(request: Any) -> RenderableType:
    columns = "mean", "p50", "p99", "min", "max"
    rows = [
        (hop, figures["count"], *(f"{figures[column]:.2f}" for column in columns))
        for hop, figures in request["hops"].items()
    ]
    title = (
        f"{request['id']} is {request['state']}: {request['prompt_tokens']} + "
        f"{request['output_tokens']} tokens in {request['age_ms']:.0f} ms. {request['error'] or ''}"
    )
    hops = table(("hop, in ms", "count", *columns), rows) if rows else "No hops (--no-observe)."
    return Group(title.rstrip(), "", attempts_table(request), "", hops)


def cordons_line(reply: Any) -> str:
    locations = (" of ".join(filter(None, (c["device"], c["node"]))) for c in reply["cordons"])
    return f"Cordoned: {', '.join(locations) or 'nothing'}."


def event_lines(events: Iterable[Any]) -> Iterable[str]:
    for event in events:
        yield f"{event['time']}  {event['instance']}  {event['kind']:<8}  {event['reason']}"
        yield from (f"    {line}" for line in event.get("last_lines", ()))
