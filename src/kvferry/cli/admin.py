"""The commands that call a running server's admin routes."""

import argparse
import asyncio
import json
import os
import ssl
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit
from urllib.request import getproxies, proxy_bypass

from aiohttp import ClientTimeout
from rich.console import RenderableType
from rich.live import Live

from kvferry.cli.api_client import BAD_REPLIES, FAILURES, ApiClient, HttpStatusError, describe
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
from kvferry.rpc.addresses import is_loopback

DEFAULT_URL = f"http://{GatewaySettings.host}:{GatewaySettings.port}"
_TIMEOUT_S = 30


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
    migrating = add("migrate", migrate)
    migrating.add_argument("--to", metavar="INSTANCE", help="By default, the scheduler chooses.")
    for parser in (migrating, add("cancel", cancel), add("trace", trace)):
        parser.add_argument("request", metavar="REQUEST", help="The id of its completion.")
    adding = add("add", add_upstream)
    adding.add_argument("upstream", metavar="UPSTREAM", help="Its URL.")
    parser = add("drain", drain)
    parser.add_argument("instance", metavar="INSTANCE")
    parser.add_argument("--restart", action="store_true", help="Start a new instance in its place.")
    parser.add_argument(
        "--cordon", choices=("device", "node"), help="Keep new instances off where it ran."
    )
    scaling = add("scale", scale)
    scaling.add_argument("instances", metavar="N", type=int, help="How many the model is to have.")
    for parser in (adding, scaling):
        parser.add_argument("--model", metavar="NAME", help="Its served name, among several.")
    parser = add("rollout", rollout)
    parser.add_argument("name", metavar="NAME", help="The model's served name.")
    parser.add_argument(
        "--to", metavar="MODEL", required=True, help="A Hugging Face name, or a server's folder."
    )
    parser.add_argument("--revision", help="A branch, tag or commit of MODEL.")
    add("restart", restart)
    for parser in (add("cordon", cordon), add("uncordon", uncordon)):
        parser.add_argument("node", metavar="NODE", help="Its address, as `status` shows it.")
        parser.add_argument("--device", help="Only this device of it, such as cuda:1.")


def status(args: argparse.Namespace) -> None:
    """Show the models, the instances, the tenants and the live requests."""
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
    added = _call(args, "/instances", {"upstream": args.upstream, "model": args.model})
    _show(args, added, lambda _: f"{added['upstream']} is {added['id']}, and {added['state']}.")


def drain(args: argparse.Namespace) -> None:
    """Move all requests off an instance, then remove or restart it."""
    path = f"/instances/{quote(args.instance, safe='')}/drain"
    outcome = "is being replaced" if args.restart else "removed"
    reply = _call(args, path, {"restart": args.restart, "cordon": args.cordon})
    _show(args, reply, lambda _: f"{args.instance} is drained and {outcome}.")


def scale(args: argparse.Namespace) -> None:
    """Start or drain units until there are N instances."""
    reply = _call(args, "/scale", {"instances": args.instances, "model": args.model})
    changes = (f" {k.title()} {', '.join(reply[k])}." for k in ("starting", "draining") if reply[k])
    _show(args, reply, lambda _: f"Scaling to {args.instances}." + "".join(changes))


def rollout(args: argparse.Namespace) -> None:
    """Replace a model's weights, one unit at a time, without failing a request."""
    # The server has a working directory of its own.
    is_here = is_loopback(urlsplit(base_url(args.url)).hostname or "") and Path(args.to).is_dir()
    body = {"model": str(Path(args.to).absolute()) if is_here else args.to}
    path = f"/models/{quote(args.name, safe='')}/rollout"
    reply = _call(args, path, body | {"revision": args.revision})
    outcome = f"Replaced {', '.join(reply['replaced']) or 'nothing'}."
    if reply["version"] == reply["previous_version"]:
        outcome = f"The weights are unchanged. {outcome}"
    _show(args, reply, lambda _: f"{reply['name']} is at version {reply['version']}. {outcome}")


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
    return _with_scheme(given).rstrip("/").removesuffix("/v1")


def proxy_for(url: str) -> str | None:
    """The proxy that the environment names. It would take loopback for its own machine."""
    parts, proxies = urlsplit(url), getproxies()
    if is_loopback(parts.hostname or "") or proxy_bypass(parts.netloc):
        return None
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    return _with_scheme(proxy) if proxy else None


def _with_scheme(address: str) -> str:
    return address if "://" in address else f"http://{address}"


def _call(args: argparse.Namespace, path: str, body: dict[str, Any] | None = None) -> Any:
    url = base_url(args.url)
    # A drain, a restart or a migration answers when it is done.
    timeout = ClientTimeout(connect=_TIMEOUT_S, sock_read=_TIMEOUT_S if body is None else None)

    async def call() -> Any:
        async with ApiClient(
            url,
            admin_key=args.admin_key,
            ssl=_tls(args) if args.cacert or args.cert else True,
            proxy=proxy_for(url),
            timeout=timeout,
            allow_redirects=False,
        ) as client:
            return await client.call(f"/admin{path}", body)

    try:
        return asyncio.run(call())
    except (HttpStatusError, *BAD_REPLIES) as error:
        if isinstance(error, HttpStatusError) and error.message:
            kind = UsageError if error.status in range(400, 500) else CommandError
            raise kind(error.message) from None
        raise UsageError(f"{url} doesn't answer as kvferry does. Check --url.") from None
    except FAILURES as error:
        raise UsageError(
            f"Can't reach a server at {url}: {describe(error)}. Check --url."
        ) from None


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
