"""The whole server, from a model's name to an open port and back."""

import asyncio
import logging
import os
import tempfile
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack, ExitStack
from dataclasses import replace
from typing import Any

from kvferry.engines.plan import Plan, Seat, engine_kind
from kvferry.files.text import user_path
from kvferry.gateway.chat_formats import ChatFormats
from kvferry.models.model import find_model
from kvferry.policy.choose import make_policy
from kvferry.protocol.addresses import LOOPBACK
from kvferry.protocol.errors import UsageError, first_of
from kvferry.protocol.questions import ListRequests
from kvferry.protocol.secret import Secret
from kvferry.protocol.words import counted
from kvferry.runtime.checks import check_plan, check_settings
from kvferry.runtime.desk import Desk
from kvferry.runtime.launch import Launch, read_secret
from kvferry.runtime.limits import raise_open_file_limit
from kvferry.runtime.loading import loading_for_good
from kvferry.runtime.local import LocalRuntime
from kvferry.runtime.members import Member
from kvferry.runtime.port import bind, hold_for_gateways, url_of
from kvferry.runtime.process import Process, Runtime
from kvferry.runtime.ray.cluster import ray_cluster
from kvferry.runtime.records import RecordsFile
from kvferry.runtime.roles.gateway import GatewayHost
from kvferry.runtime.roles.scheduler import SchedulerHost
from kvferry.runtime.scaler import Scaler
from kvferry.runtime.settings import ServeSettings
from kvferry.runtime.supervisor import Supervisor
from kvferry.stores.choose import checked_url
from kvferry.tokenizer.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_LAST_WRITES_S = 3.0
_LONGEST_TMPDIR = 64
"""A socket's whole path has room for about 100 bytes."""


class Server:
    def __init__(self, settings: ServeSettings) -> None:
        """Does the slow, blocking part of starting: downloads, and loading the tokenizer."""
        check_settings(settings)
        if file := settings.links.cluster_secret_file:
            read_secret(file := str(user_path(file).absolute()))
            settings = replace(settings, links=replace(settings.links, cluster_secret_file=file))
        if url := settings.store.kv_store:
            settings = replace(settings, store=replace(settings.store, kv_store=checked_url(url)))
        self._policy = make_policy(settings.policy.policy, settings.scheduling)
        raise_open_file_limit()
        self._listener = bind(settings.server)  # A port in use is found before a download.
        self.url = url_of(settings.server, self._listener)

        chosen = settings.model
        model = find_model(chosen.model, chosen.revision, with_code=chosen.trust_remote_code)
        log.info("Loading the tokenizer")
        with loading_for_good():
            self._tokenizer = Tokenizer(model, chosen)
            ChatFormats(self._tokenizer, chosen).report()
            kind, vocabulary = engine_kind(settings.engine), self._tokenizer.vocabulary
        self._belongings = ExitStack()
        self._runtime = runtime = _make_runtime(settings, self._belongings)
        plan = _plan(
            settings, lambda n: kind.plan(model, settings.engine, n, vocabulary, runtime.gpus)
        )
        check_plan(settings, plan, runtime.machines)
        server = replace(settings.server, port=self._listener.getsockname()[1])
        settings = replace(settings, server=server, model=self._tokenizer.settings)
        secret = None if file else Secret()
        self._common = Launch(settings, plan, kind.fingerprint(plan), secret, runtime.host)
        self._records = RecordsFile(name) if (name := settings.logging.records) else None
        self._stopping = asyncio.Event()
        self._hurried = asyncio.Event()

    def stop(self) -> None:
        """Let streams finish, and end. Asked twice, don't wait for them."""
        (self._hurried if self._stopping.is_set() else self._stopping).set()

    async def run(self, when_ready: Callable[[], Awaitable[None]] | None = None) -> None:
        """Serve until stopped."""
        with self._belongings:
            folder = _make_temp_folder(self._belongings)
            common = replace(self._common, folder=folder)
            supervisor = Supervisor(common, self._runtime, self._records)
            try:
                async with AsyncExitStack() as stack:
                    opening = stack.enter_async_context(supervisor.observatory.open())
                    if await self._unless_stopped(opening):
                        await self._serve(supervisor, when_ready)
            except ExceptionGroup as group:
                raise first_of(group) from None

    async def _unless_stopped(self, work: Coroutine[Any, Any, None]) -> bool:
        """Returns whether it was done."""
        async with asyncio.TaskGroup() as group:
            tasks = group.create_task(work), group.create_task(self._stopping.wait())
            for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[1]:
                task.cancel()
        return not self._stopping.is_set()

    async def _serve(
        self, supervisor: Supervisor, when_ready: Callable[[], Awaitable[None]] | None
    ) -> None:
        settings = self._common.settings

        async def announce() -> None:
            await supervisor.whole.wait()
            await supervisor.ask_gateways(ListRequests())  # So they have heard that they are open.
            count = sum(member.state == "ready" for member in supervisor.members("instance"))
            instances = counted(count, "instance")
            log.info("Serving %s on %s at %s", settings.served_name, instances, self.url)
            if when_ready:
                await when_ready()

        async def hurry() -> None:
            await self._hurried.wait()
            await supervisor.close_gateways(0)

        supervisor.desk = desk = Desk(supervisor, scaler := Scaler(supervisor))
        if settings.cluster.gateways == 1:
            lodgers = self._lodge(supervisor)
        else:
            lodgers, self._listener = [], hold_for_gateways(self._listener)
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(work) for work in (*lodgers, supervisor.run(), hurry())]
            works = announce(), scaler.autoscale(), supervisor.observatory.watch(desk.status)
            while_open = [group.create_task(work) for work in works]
            await self._stopping.wait()
            for task in while_open:
                task.cancel()
            await supervisor.close_gateways(settings.cluster.shutdown_timeout_s)
            if not self._hurried.is_set():
                await supervisor.flush(_LAST_WRITES_S, writes=True)
            for task in tasks:
                task.cancel()

    def _lodge(self, supervisor: Supervisor) -> list[Coroutine[Any, Any, None]]:
        """A lone gateway and the scheduler run in this process, where a link is a call."""
        launches = [supervisor.launch(role, 0, Seat()) for role in ("gateway", "scheduler")]
        gateway = GatewayHost(launches[0], self._tokenizer)
        scheduler = SchedulerHost(launches[1], self._policy)
        for launch, calls in zip(launches, (gateway.calls, scheduler.calls), strict=True):
            supervisor.lodgers.append(Member(launch, _Self(launch), ready_at=time.monotonic()))
            supervisor.calls.board.join(calls.board)
        scheduler.board.join(gateway.gateway.board)
        return [gateway.run(lambda: self._listener), scheduler.run()]


class _Self(Process):
    ending = exit_code = None

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch.id, launch.host or LOOPBACK, os.getpid(), ())

    async def end(self) -> None:
        pass


def _plan(settings: ServeSettings, plan_for: Callable[[int | None], Plan]) -> Plan:
    """Cores are divided between as many as there may be, and GPUs only between the first."""
    size = settings.size
    is_given = settings.cluster.instances or size.min_instances or size.max_instances
    plan = plan_for(settings.sizes(0).first if is_given else None)
    if plan.seats[0].gpus:
        return plan
    sizes = settings.sizes(size.unit_size if len(plan.seats) % size.unit_size else len(plan.seats))
    return (
        plan if sizes.most == len(plan.seats) else plan_for(sizes.most).starting_with(sizes.first)
    )


def _make_temp_folder(belongings: ExitStack) -> str:
    try:
        within = "/tmp" if len(os.fsencode(tempfile.gettempdir())) > _LONGEST_TMPDIR else None
        folder = tempfile.TemporaryDirectory("", "kvferry-", within, ignore_cleanup_errors=True)
    except OSError as error:
        raise UsageError(f"Can't make a temp folder: {error}. Set TMPDIR to another.") from None
    return belongings.enter_context(folder)


def _make_runtime(settings: ServeSettings, belongings: ExitStack) -> Runtime:
    if settings.cluster.runtime == "local":
        return LocalRuntime()
    belongings.enter_context(ray_cluster(settings.cluster.ray_address))
    from kvferry.runtime.ray.runtime import RayRuntime

    return RayRuntime()
