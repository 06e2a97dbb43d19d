"""One instance that stands alone, from joining a unit to its exit."""

import asyncio
import logging
import math
import time
from dataclasses import replace
from typing import Any, NoReturn

import msgspec

from kvferry.instance.config import InstanceConfig
from kvferry.instance.main import InstanceServer
from kvferry.launcher.preparation import checked_adapter
from kvferry.launcher.standalone.model_files import ModelFiles
from kvferry.launcher.standalone.role import call_until_granted, race, say_farewell
from kvferry.launcher.standalone.settings import InstanceRoleSettings
from kvferry.observe.prometheus import Prometheus
from kvferry.protocol import control
from kvferry.protocol.errors import CallError, EngineError, UsageError
from kvferry.protocol.events import Event
from kvferry.protocol.messages import Hello
from kvferry.protocol.types import LoraAdapter, Unit
from kvferry.rpc.port import Port
from kvferry.supervisor.controller import GRACE_S

log = logging.getLogger(__name__)

_POLL_S = 0.1
_NOT_CONFIRMED = "A gateway can't use it yet."


class StandaloneInstance(InstanceServer):
    """It holds what operators decided, so that this outlives every scheduler."""

    def __init__(
        self,
        config: InstanceConfig,
        port: Port,
        settings: InstanceRoleSettings,
        files: ModelFiles,
        metrics: Prometheus,
    ) -> None:
        super().__init__(config, port)
        self._settings = settings
        self._files = files
        self._metrics = metrics
        self._is_loaded = self._is_confirmed = False
        self._cordons = control.HeldCordons()
        self._adapters = control.HeldAdapters()
        self._draining: control.Draining | None = None
        self._is_draining = asyncio.Event()
        self._hello_changed = asyncio.Event()
        self._deadline = math.inf
        self._exit: control.Exit | None = None

    @property
    def why_unready(self) -> str | None:
        if self._draining:
            return f"It is draining, as {self._draining.reason}."
        if not self._is_loaded:
            return "The model is still loading."
        if self._is_confirmed:
            return None
        return _NOT_CONFIRMED if self.channel.leader else "No scheduler can be reached."

    def drain(self, draining: control.Draining) -> None:
        if draining.grace_s is not None:  # The scheduler gets to act first.
            self._deadline = min(self._deadline, time.monotonic() + draining.grace_s + 2 * GRACE_S)
        if not self._draining:
            log.info("%s is draining, as %s", self.config.rpc.id, draining.reason)
            self._draining = draining
            self._is_draining.set()

    async def run(self) -> bool:
        """Returns whether another should start in its place."""
        async with self.engine_cleanup:
            await race(self._until_over(), self._keep_links(), self._serve())
        if self._exit:
            return self._exit.restart
        return bool(self._draining and self._draining.restart)

    async def _join_and_load(self) -> None:
        wish, config = self._settings.unit, self.config
        pd_role = None if wish.pd_role == "auto" else wish.pd_role
        join = control.JoinUnit(wish.unit_size, "mixed" if config.plan.pooling else pd_role)
        formed = msgspec.convert(await call_until_granted(self.channel, join), control.FormedUnit)
        members, edit = formed.members, msgspec.structs.replace
        assert config.rpc.process
        process = edit(config.rpc.process, members=members, pd_role=formed.pd_role)
        rpc, unit = (
            replace(config.rpc, process=process),
            Unit(members[0], len(members), formed.pd_role),
        )
        self.config = edit(config, rpc=rpc, unit=unit, rank=members.index(rpc.id))
        self.channel.transport.hello = rpc.hello
        self._hello_changed.set()
        # An upstream is waited for, however long it takes.
        limit_s = None if config.assignment.upstream else self._settings.lifetime.startup_timeout_s
        try:
            await asyncio.wait_for(self.load(), limit_s)
        except TimeoutError:
            raise EngineError(f"It wasn't ready in {limit_s:g} s (--startup-timeout-s).") from None

    async def _serve(self) -> None:
        await self._join_and_load()
        async with self.serving():
            self._is_loaded = True
            self._hello_changed.set()
            await race(self._confirm(), self._is_draining.wait())
            await self._is_draining.wait()
            draining = self._draining
            assert draining
            await self.channel.notify_when(self._is_draining, lambda: draining)

    async def _confirm(self) -> None:
        """A rolling update stops an old instance as soon as this one is ready."""
        await call_until_granted(self.channel, control.ConfirmReady())
        self._is_confirmed = True
        log.info("%s is ready, at %s", self.config.rpc.id, self.host.transport.hello.address)

    async def _keep_links(self) -> NoReturn:
        """Only a new link carries a new `Hello`, so those that are just opening end too."""
        while True:
            self._hello_changed.clear()
            linking = self.config.rpc.link_to_supervisors(self.channel)
            await race(self._hello_changed.wait(), linking)

    async def _until_over(self) -> None:
        """With no scheduler to move its requests, they finish here."""
        while not (self._exit or time.monotonic() > self._deadline):
            has_work = self._is_loaded and (self.channel.leader or not self.host.is_empty)
            if self._draining and not has_work:
                break
            await asyncio.sleep(_POLL_S)
        await say_farewell(self.channel, self._draining or control.Draining("its unit has ended"))

    def _report(self, event: Event) -> None:
        self._metrics.observe(event)
        super()._report(event)

    def _on_link(self, peer: str, hello: Hello | None) -> None:
        if hello:
            self.channel.notify(peer, self._cordons)
            self.channel.notify(peer, self._adapters)
            if self._draining:
                self.channel.notify(peer, self._draining)

    async def _handle(self, peer: str, call: control.Call) -> Any:
        match call:
            case control.Draining() if peer == self.channel.leader:
                self.drain(call)
            case control.Exit() if peer == self.channel.leader:
                self._exit = call
            case control.HeldCordons(version) if version > self._cordons.version:
                self._cordons = call
                self.channel.notify_all(call)
            case control.HeldAdapters(version) if version > self._adapters.version:
                self._adapters = call
                self.channel.notify_all(call)
            case control.LoadAdapter(name, path):
                return await asyncio.to_thread(self._find_adapter, name, path)
            case control.DescribeModel():
                return self._files.description
            case control.ReadModelFile():
                return self._files.read(call)
            case _ if self._is_loaded:
                return await super()._handle(peer, call)
        return None

    def _find_adapter(self, name: str, path: str) -> LoraAdapter:
        try:
            return checked_adapter(self.config.plan, self.config.pool.model, name, path)
        except UsageError as error:
            raise CallError(400, str(error)) from None
