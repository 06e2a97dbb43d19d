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

from kvferry.config.files import user_path
from kvferry.engines.plan import DeviceAssignment, Plan, engine_kind
from kvferry.gateway.chat.formats import ChatFormats
from kvferry.gateway.http.port import bind, hold_for_gateways, url_of
from kvferry.gateway.main import GatewayHost
from kvferry.kv.store.registry import checked_url
from kvferry.launcher.admin_service import AdminService
from kvferry.launcher.checks import check_plan, check_settings
from kvferry.launcher.local import LocalRuntime
from kvferry.launcher.members import Member
from kvferry.launcher.process_spec import ProcessSpec, read_secret
from kvferry.launcher.ray.cluster import ray_cluster
from kvferry.launcher.runtime import Process, Runtime
from kvferry.launcher.scaler import Scaler
from kvferry.launcher.settings import ServeSettings
from kvferry.launcher.supervisor import Supervisor
from kvferry.models.model import find_model
from kvferry.models.tokenizer import Tokenizer
from kvferry.observe.records_file import RecordsFile
from kvferry.processes import loading_for_good, raise_open_file_limit
from kvferry.protocol.control import ListRequests
from kvferry.protocol.errors import UsageError, counted, first_of
from kvferry.rpc.addresses import LOOPBACK
from kvferry.rpc.auth import Secret
from kvferry.scheduler.main import SchedulerHost
from kvferry.scheduler.policies.registry import make_policy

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
        self._common = ProcessSpec(settings, plan, kind.fingerprint(plan), secret, runtime.host)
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
                    opening = stack.enter_async_context(supervisor.bus.open())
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

        supervisor.admin = admin = AdminService(supervisor, scaler := Scaler(supervisor))
        if settings.cluster.gateways == 1:
            lodgers = self._lodge(supervisor)
        else:
            lodgers, self._listener = [], hold_for_gateways(self._listener)
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(work) for work in (*lodgers, supervisor.run(), hurry())]
            works = announce(), scaler.autoscale(), supervisor.bus.watch(admin.status)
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
        specs = [supervisor.spec(role, 0, DeviceAssignment()) for role in ("gateway", "scheduler")]
        gateway = GatewayHost(specs[0], self._tokenizer)
        scheduler = SchedulerHost(specs[1], self._policy)
        for spec, calls in zip(specs, (gateway.calls, scheduler.calls), strict=True):
            supervisor.lodgers.append(Member(spec, _Self(spec), ready_at=time.monotonic()))
            supervisor.calls.transport.join(calls.transport)
        scheduler.transport.join(gateway.gateway.transport)
        return [gateway.run(lambda: self._listener), scheduler.run()]


class _Self(Process):
    ending = exit_code = None

    def __init__(self, spec: ProcessSpec) -> None:
        super().__init__(spec.id, spec.host or LOOPBACK, os.getpid(), ())

    async def end(self) -> None:
        pass


def _plan(settings: ServeSettings, plan_for: Callable[[int | None], Plan]) -> Plan:
    """Cores are divided between as many as there may be, and GPUs only between the first."""
    size = settings.size
    is_given = settings.cluster.instances or size.min_instances or size.max_instances
    plan = plan_for(settings.sizes(0).first if is_given else None)
    if plan.assignments[0].gpus:
        return plan
    sizes = settings.sizes(
        size.unit_size if len(plan.assignments) % size.unit_size else len(plan.assignments)
    )
    return (
        plan
        if sizes.most == len(plan.assignments)
        else plan_for(sizes.most).starting_with(sizes.first)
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
    from kvferry.launcher.ray.runtime import RayRuntime

    return RayRuntime()
