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
    """An older server has no models or tenants."""
    models, tenants = cluster.get("models", []), cluster.get("tenants", [])
    parts: list[RenderableType] = [_models_table(models), ""] if models else []
    parts.append(_instances_table(cluster["instances"], models))
    parts += [f"\n{m['name']} doesn't load: {m['failure']}" for m in models if m["failure"]]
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
    if tenants:
        parts += ["", _tenants_table(tenants)]
    parts.append(f"\n{len(live)} live requests, {cluster['queued']} of them queued")
    return Group(*parts, *([_requests_table(live)] if live else []))


def _models_table(models: list[Any]) -> Table:
    return table(
        ("model", "state", "ready", "queued", "version", "source", "adapters"),
        (
            (
                *(m["name"], m["state"], f"{m['ready_instances']}/{m['desired_instances']}"),
                m["queued"],
                "\n".join(version["version"] for version in m["versions"]) or None,
                "\n".join(version["source"] or "-" for version in m["versions"]) or None,
                ", ".join(m["adapters"]) or None,
            )
            for m in models
        ),
    )


def _instances_table(instances: list[Any], models: list[Any]) -> Table:
    """It names models and versions only where they differ."""
    differing = ["model"] * (len(models) > 1)
    differing += ["version"] * any(len(model["versions"]) > 1 for model in models)
    return table(
        (
            *("instance", *differing, "unit", "role", "state", "node", "device", "pid"),
            *("running", "waiting", "held", "cached", "blocks"),
        ),
        (
            (
                *(i["id"], *(i[key] for key in differing), i["unit"], i["role"], i["state"]),
                *(i["node"], ",".join(i["devices"]), i["pid"], i["running"]),
                *(i["waiting"], i["blocks_held"], i["blocks_cached"], i["blocks_total"]),
            )
            for i in instances
        ),
    )


def _tenants_table(tenants: list[Any]) -> Table:
    return table(
        ("tenant", "weight", "queued", "running", "tokens, last minute"),
        (
            (t["name"], f"{t['weight']:g}", t["queued"], t["running"], t["tokens_last_minute"])
            for t in tenants
        ),
    )


def _requests_table(live: list[Any]) -> Table:
    return table(
        ("request", "model", "tenant", "instance", "prompt", "output", "attempts"),
        (
            (
                *(r["id"], r.get("model"), r.get("tenant"), r["instance"]),
                *(r["prompt_tokens"], r["output_tokens"], len(r["attempts"])),
            )
            for r in live
        ),
    )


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
