"""The admin routes' answers, for the terminal."""

from collections.abc import Iterable
from typing import Any

from rich.console import Group, RenderableType

from kvferry.cli.tables import attempts_table, table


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
    if len(cluster["gateways"]) > 1:
        rows = (
            (one["id"], one["state"], one["node"], one["pid"], one.get("url"))
            for one in (cluster["scheduler"], *cluster["gateways"])
        )
        parts += ["", table(("scheduler, gateways", "state", "node", "pid", "url"), rows)]
    parts += [
        f"\n{i['id']} waits: {i['waits_for']}." for i in cluster["instances"] if i["waits_for"]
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
    spots = (" of ".join(filter(None, (c["device"], c["node"]))) for c in reply["cordons"])
    return f"Cordoned: {', '.join(spots) or 'nothing'}."


def event_lines(events: Iterable[Any]) -> Iterable[str]:
    for event in events:
        yield f"{event['time']}  {event['instance']}  {event['kind']:<8}  {event['reason']}"
        yield from (f"    {line}" for line in event.get("last_lines", ()))
