"""The clients of the admin routes."""

import argparse
import json
import os
import ssl
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

import httpx
from rich.console import RenderableType
from rich.live import Live

from kvferry.cli.commands import Commands, add_command
from kvferry.cli.tables import (
    attempts_table,
    console,
    cordons_line,
    event_lines,
    status_tables,
    trace_tables,
)
from kvferry.gateway.settings import GatewaySettings
from kvferry.protocol.errors import CommandError, UsageError, blaming_input

DEFAULT_URL = f"http://{GatewaySettings.host}:{GatewaySettings.port}"


def register(commands: Commands) -> None:
    def add(name: str, run: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
        parser = add_command(commands, name, run)
        parser.add_argument(
            "--url",
            default=os.environ.get("KVFERRY_URL", DEFAULT_URL),
            help=f"The server. (default: KVFERRY_URL, or {DEFAULT_URL})",
        )
        parser.add_argument(
            "--admin-key",
            default=os.environ.get("KVFERRY_ADMIN_KEY"),
            help="The server's admin key. (default: KVFERRY_ADMIN_KEY)",
        )
        parser.add_argument(
            "--cacert", metavar="FILE", help="The authority of the server's certificate, as PEM."
        )
        parser.add_argument(
            "--cert", metavar="FILE", help="A client certificate and its key, as PEM."
        )
        parser.add_argument("--json", action="store_true", help="Print the route's JSON.")
        return parser

    add("status", status).add_argument("--watch", action="store_true", help="Refresh every second.")
    add("events", events)
    parser = add("migrate", migrate)
    parser.add_argument("request", metavar="REQUEST", help="The id of its completion.")
    parser.add_argument("--to", metavar="INSTANCE", help="By default, the scheduler chooses.")
    add("cancel", cancel).add_argument(
        "request", metavar="REQUEST", help="The id of its completion."
    )
    add("trace", trace).add_argument("request", metavar="REQUEST", help="The id of its completion.")
    add("add", add_upstream).add_argument("upstream", metavar="UPSTREAM", help="Its URL.")
    parser = add("drain", drain)
    parser.add_argument("instance", metavar="INSTANCE")
    parser.add_argument("--restart", action="store_true", help="Start a new instance in its place.")
    parser.add_argument(
        "--cordon", choices=("device", "node"), help="Keep new instances off where it ran."
    )
    add("scale", scale).add_argument("instances", metavar="N", type=int, help="How many in all.")
    add("restart", restart)
    for parser in (add("cordon", cordon), add("uncordon", uncordon)):
        parser.add_argument("node", metavar="NODE", help="Its address, as `status` shows it.")
        parser.add_argument("--device", help="Only this device of it, such as cuda:1.")


def status(args: argparse.Namespace) -> None:
    """Show the instances and the live requests."""
    if not args.watch:
        _show(args, _call(args, "/instances"), lambda cluster: _status(args, cluster))
        return
    with Live(console=console, auto_refresh=False) as live:
        while True:
            cluster = _call(args, "/instances")
            if args.json:
                print(json.dumps(cluster), flush=True)
            elif console.is_terminal:
                live.update(_status(args, cluster), refresh=True)
            else:
                console.print(_status(args, cluster))
            time.sleep(1)


def events(args: argparse.Namespace) -> None:
    """Show recent starts, drains, deaths, failovers and scaling decisions."""
    _show(args, _call(args, "/events"), lambda reply: "\n".join(event_lines(reply["events"])))


def migrate(args: argparse.Namespace) -> None:
    """Move a running request to another instance."""
    request = _call(args, f"/requests/{quote(args.request, safe='')}/migrate", {"to": args.to})
    _show(args, request, attempts_table)


def cancel(args: argparse.Namespace) -> None:
    """End a request."""
    request = _call(args, f"/requests/{quote(args.request, safe='')}/cancel", {})
    _show(args, request, lambda _: f"Cancelled after {request['output_tokens']} tokens.")


def trace(args: argparse.Namespace) -> None:
    """Show a request's attempts, and the time of each hop on its way."""
    _show(args, _call(args, f"/requests/{quote(args.request, safe='')}"), trace_tables)


def add_upstream(args: argparse.Namespace) -> None:
    """Add an upstream server to a cluster of them."""
    added = _call(args, "/instances", {"upstream": args.upstream})
    _show(args, added, lambda _: f"{added['upstream']} is {added['id']}, and {added['state']}.")


def drain(args: argparse.Namespace) -> None:
    """Move all requests off an instance, then remove or restart it."""
    path = f"/instances/{quote(args.instance, safe='')}/drain"
    fate = "is being replaced" if args.restart else "removed"
    reply = _call(args, path, {"restart": args.restart, "cordon": args.cordon})
    _show(args, reply, lambda _: f"{args.instance} is drained and {fate}.")


def scale(args: argparse.Namespace) -> None:
    """Start or drain units until there are N instances."""
    reply = _call(args, "/scale", {"instances": args.instances})
    changes = (f" {k.title()} {', '.join(reply[k])}." for k in ("starting", "draining") if reply[k])
    _show(args, reply, lambda _: f"Scaling to {args.instances}." + "".join(changes))


def restart(args: argparse.Namespace) -> None:
    """Replace every unit in turn, after moving its requests to the others."""
    reply = _call(args, "/restart", {})
    _show(args, reply, lambda _: f"Replaced {', '.join(reply['replaced']) or 'nothing'}.")


def cordon(args: argparse.Namespace) -> None:
    """Drain a node or a device, and keep new instances off it."""
    reply = _call(args, f"/nodes/{quote(args.node, safe='')}/cordon", {"device": args.device})
    drained = ", ".join(reply["drained"]) or "nothing"
    _show(args, reply, lambda _: f"Drained {drained}. {cordons_line(reply)}")


def uncordon(args: argparse.Namespace) -> None:
    """Let instances onto a node or a device again."""
    path = f"/nodes/{quote(args.node, safe='')}/uncordon"
    _show(args, _call(args, path, {"device": args.device}), cordons_line)


def base_url(given: str) -> str:
    return (given if "://" in given else f"http://{given}").rstrip("/").removesuffix("/v1")


def _call(args: argparse.Namespace, path: str, body: dict[str, Any] | None = None) -> Any:
    url = base_url(args.url)
    try:
        response = httpx.request(
            "GET" if body is None else "POST",
            f"{url}/admin{path}",
            json=body,
            verify=_tls(args) if args.cacert or args.cert else True,
            headers={b"Authorization": f"Bearer {args.admin_key}".encode()}
            if args.admin_key
            else {},
            # A drain, a restart or a migration answers when it is done.
            timeout=httpx.Timeout(30) if body is None else httpx.Timeout(30, read=None),
        )
        content = response.json()
        if response.is_success:
            return content
        message = content["error"]["message"]
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise UsageError(f"Can't reach a server at {url}: {error}. Check --url.") from None
    except (ValueError, KeyError, TypeError):
        raise UsageError(f"{url} doesn't answer as kvferry does. Check --url.") from None
    raise (UsageError if response.is_client_error else CommandError)(message)


def _tls(args: argparse.Namespace) -> ssl.SSLContext:
    with blaming_input("Can't load --cacert."):
        context = ssl.create_default_context(cafile=args.cacert)
    if args.cert:
        with blaming_input("Can't load a certificate and its key from --cert."):
            context.load_cert_chain(args.cert)
    return context


def _show(args: argparse.Namespace, reply: Any, render: Callable[[Any], RenderableType]) -> None:
    if args.json:
        print(json.dumps(reply, indent=2))
    else:
        console.print(render(reply))


def _status(args: argparse.Namespace, cluster: Any) -> RenderableType:
    return status_tables(cluster, _call(args, "/requests")["requests"])
