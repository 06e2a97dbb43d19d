"""What the three commands have in common: an identity, signals, probes and an ending."""

import asyncio
import logging
import os
import secrets
import signal
import socket
import sys
from collections.abc import Awaitable, Coroutine
from contextlib import ExitStack, suppress
from typing import Any, NoReturn, TypeVar

import uvloop

from kvferry.launcher.preparation import checked_links, hide_secrets
from kvferry.observe.logs import drain_log, set_up_logging
from kvferry.observe.settings import LogSettings
from kvferry.processes import collect_young_garbage, raise_open_file_limit
from kvferry.protocol import control
from kvferry.protocol.errors import CallError, CommandError, EngineError, UsageError, first_of
from kvferry.protocol.types import RoleName
from kvferry.rpc.addresses import is_loopback, join_address, split_address
from kvferry.rpc.control_channel import ControlChannel
from kvferry.rpc.discovery import own_address_towards, watch_names
from kvferry.rpc.settings import LinkSettings

log = logging.getLogger(__name__)

T = TypeVar("T")

_RETRY_S = 0.25
_FAREWELL_S = 1.0


class RoleProcess:
    def __init__(self, links: LinkSettings, log_settings: LogSettings) -> None:
        if not links.cluster_secret_file:
            raise UsageError(
                "A role that stands alone needs --cluster-secret-file, with the same secret in "
                "every process. Make one with `openssl rand -hex 32`."
            )
        if links.output_queue == "rayqueue":
            raise UsageError("--output-queue rayqueue needs `serve --runtime ray`.")
        self.links = checked_links(links)
        self.cleanup = ExitStack()
        self.terminated = asyncio.Event()
        self.restarts = False
        """Whether the same command takes this process's place at its end."""
        self._environment = dict(os.environ)
        hide_secrets()
        set_up_logging(log_settings)
        raise_open_file_limit()

    def run(self, work: Coroutine[Any, Any, None]) -> NoReturn:
        uvloop.run(self._run(work))

    async def _run(self, work: Coroutine[Any, Any, None]) -> NoReturn:
        """A normal exit would wait for threads, which may be loading or stuck in a step."""
        task, code = asyncio.create_task(race(work, collect_young_garbage())), 0

        def on_signal() -> None:
            if self.terminated.is_set():
                task.cancel()
            self.terminated.set()

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, on_signal)
        try:
            with self.cleanup, suppress(asyncio.CancelledError):
                await task
        except Exception as group:
            if isinstance(error := first_of(group), UsageError | CommandError | EngineError):
                print(f"kvferry: {error}", file=sys.stderr)
            else:
                log.error("The process failed", exc_info=error)
            code = 2 if isinstance(error, UsageError) else 1
        drain_log()
        if self.restarts and not (code or self.terminated.is_set()):
            os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], self._environment)
        os._exit(code)


def new_id(role: RoleName) -> str:
    """On Kubernetes, the host's name is the pod's."""
    return f"{role[0]}-{socket.gethostname().partition('.')[0]}-{secrets.token_hex(3)}"


def checked_address(given: str, flag: str, default_port: int | None = None) -> str:
    address = given.strip()
    if default_port is not None and not _has_port(address):
        address = join_address(address.strip("[]"), default_port)
    with suppress(ValueError):
        host, port = split_address(address)
        host.encode("idna")
        is_plain = "/" not in address and len(address.split()) == 1 and _has_port(address)
        if host and is_plain and 0 <= port < 1 << 16:
            return address
    raise UsageError(f"{flag} must be HOST:PORT, such as 10.0.0.5:7400; not {given!r}.")


def _has_port(address: str) -> bool:
    return address.count(":") == 1 or "]:" in address


def checked_schedulers(given: tuple[str, ...]) -> tuple[str, ...]:
    if not (names := [name for name in ",".join(given).split(",") if name.strip()]):
        raise UsageError("--scheduler is missing. Give the HOST:PORT of `kvferry scheduler`.")
    return tuple(checked_address(name, "--scheduler") for name in names)


async def own_address(schedulers: tuple[str, ...]) -> str:
    """The one from which this machine reaches them. It waits until one of their names resolves."""
    found = set[str]().union(*(await anext(watch_names(schedulers))).values())
    address = min(found, key=lambda one: (is_loopback(split_address(one)[0]), one))
    try:
        return own_address_towards(address)
    except OSError as error:
        raise UsageError(f"Can't reach --scheduler {address}: {error.strerror}.") from None


async def call_until_granted(channel: ControlChannel, call: control.Call) -> Any:
    """The first try waits too, so that there is a link to every scheduler by then."""
    last_refusal = None
    while True:
        await asyncio.sleep(_RETRY_S)
        try:
            return await channel.call_leader(call)
        except CallError as error:
            if last_refusal != (last_refusal := error.fields[1]):
                log.info("Waiting. %s", last_refusal)


async def say_farewell(channel: ControlChannel, draining: control.Draining) -> None:
    """So that no supervisor takes the exit for a death."""
    emptied = control.Emptied(channel.transport.hello.name)
    channel.notify_all(draining)
    calls = (channel.call(supervisor, emptied) for supervisor in channel.supervisors)
    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), _FAREWELL_S)


async def race(first: Awaitable[T], *others: Awaitable[Any]) -> T | None:
    """Ends when any does, and cancels the rest. Returns the result of `first`, if it has one."""

    async def run(work: Awaitable[Any]) -> Any:
        return await work

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(run(work)) for work in (first, *others)]
        for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[1]:
            task.cancel()
    return None if tasks[0].cancelled() else tasks[0].result()
