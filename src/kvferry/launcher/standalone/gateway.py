"""`kvferry gateway`: it learns the model from the cluster, serves, and leaves gently at SIGTERM."""

import asyncio
import logging
import os
import shutil
import socket
import tempfile
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from kvferry.gateway.config import GatewayConfig
from kvferry.gateway.http.port import bind, url_of
from kvferry.gateway.http.startup import StartupServer
from kvferry.gateway.http.tls import tls_context
from kvferry.gateway.main import GatewayServer
from kvferry.gateway.response_store.location import checked_store
from kvferry.gateway.response_store.settings import PRIVATE_FOLDER
from kvferry.launcher.preparation import load_model, make_temp_folder
from kvferry.launcher.standalone.model_files import ModelDescription, fetch_files
from kvferry.launcher.standalone.role import (
    RoleProcess,
    call_until_granted,
    checked_schedulers,
    new_id,
    own_address,
    race,
    say_farewell,
)
from kvferry.launcher.standalone.settings import GatewayRoleSettings
from kvferry.models.settings import ModelSettings
from kvferry.models.tokenizer import Tokenizer
from kvferry.observe.prometheus import Prometheus
from kvferry.observe.records_file import RecordsFile
from kvferry.processes import map_link_buffers_apart
from kvferry.protocol import admin, control
from kvferry.protocol.errors import CallError, UsageError
from kvferry.protocol.events import Event
from kvferry.protocol.types import ProcessInfo
from kvferry.rpc.config import PLACEMENT_ROUTE, RpcConfig
from kvferry.rpc.control_channel import ControlChannel
from kvferry.supervisor.admin_service import no_metrics

log = logging.getLogger(__name__)

_CHECK_MODEL_S = 1.0
_LAST_REQUESTS_S = 0.5
"""A client that has just connected gets this long to send its request."""


def run_gateway_alone(settings: GatewayRoleSettings) -> NoReturn:
    process = RoleProcess(settings.links, settings.logging)
    map_link_buffers_apart()
    schedulers = checked_schedulers(settings.cluster.scheduler)
    tls_context(settings.server)
    settings = replace(settings, responses=checked_store(settings.responses))
    records = RecordsFile(name) if (name := settings.logging.records) else None
    listener = bind(settings.server)
    startup = StartupServer(settings.server, listener)

    async def run() -> None:
        prepared = await race(_prepare(settings, schedulers, process), process.terminated.wait())
        if prepared:
            await StandaloneGateway(*prepared, settings, process, records).serve(listener, startup)

    process.run(run())


async def _prepare(
    settings: GatewayRoleSettings, schedulers: tuple[str, ...], process: RoleProcess
) -> tuple[GatewayConfig, Tokenizer]:
    id, folder = new_id("gateway"), make_temp_folder(process.cleanup)
    node = await own_address(schedulers)
    rpc = RpcConfig(id, "", process.links, None, node, folder, schedulers=schedulers)
    channel = rpc.control_channel(lambda *_: asyncio.sleep(0))
    async with asyncio.TaskGroup() as tasks:
        linking = tasks.create_task(rpc.link_to_supervisors(channel))
        description, model = await _learn_model(channel, settings.model, folder)
        status = await call_until_granted(channel, control.ListInstances())
        linking.cancel()
    try:
        _, tokenizer = await asyncio.to_thread(load_model, model)
    except UsageError as error:
        if settings.model.model:
            raise
        way_out = "If it needs its own code, give the gateway MODEL and --trust-remote-code."
        raise UsageError(f"{error} Its files came from an instance. {way_out}") from None
    info = ProcessInfo("gateway", node, os.getpid(), members=(id,))
    config = GatewayConfig(
        replace(rpc, fingerprint=description.fingerprint, process=info),
        settings.server,
        settings.requests,
        tokenizer.settings,
        settings.server.names_or(description.served_names),
        description.plan(tokenizer.vocabulary.folder),
        settings.observing.observe,
        (status["policy"], len(status["instances"])) if settings.logging.records else None,
        settings.responses,
        f"{folder}/{PRIVATE_FOLDER}",
        shares_store=bool(settings.responses.response_store),
    )
    return config, tokenizer


async def _learn_model(
    channel: ControlChannel, own: ModelSettings, folder: str
) -> tuple[ModelDescription, ModelSettings]:
    """The gateway's own flags override the instance's."""
    given = {f.name: value for f in fields(own) if (value := getattr(own, f.name)) != f.default}
    while True:
        reply = await call_until_granted(channel, control.DescribeModel())
        description = msgspec.convert(reply, ModelDescription)
        if own.model:
            return description, replace(description.settings, **given)
        try:
            files = tempfile.mkdtemp(dir=folder)
            await fetch_files(channel, description.files, Path(files))
            return description, replace(description.settings, model=files, **given)
        except CallError as error:
            log.warning("The tokenizer is fetched again. %s", error.fields[1])
            shutil.rmtree(files)


class StandaloneGateway(GatewayServer):
    def __init__(
        self,
        config: GatewayConfig,
        tokenizer: Tokenizer,
        settings: GatewayRoleSettings,
        process: RoleProcess,
        records: RecordsFile | None,
    ) -> None:
        super().__init__(config, tokenizer)
        self._lifetime = settings.lifetime
        self._process = process
        self._records = records
        self._metrics = Prometheus()
        self._schedulers: list[str] = []

    async def serve(self, listener: socket.socket, startup: StartupServer) -> None:
        config = self._config

        def open_port() -> socket.socket:
            startup.close()
            log.info("Serving %s at %s", config.served_names[0], url_of(config.server, listener))
            return listener

        linking = config.rpc.link_to_supervisors(self.channel)
        await race(self._leave_when_due(), self.run(open_port), linking, self._watch_schedulers())

    async def _watch_schedulers(self) -> None:
        async for addresses in self._config.rpc.watch_schedulers(PLACEMENT_ROUTE):
            self._schedulers = addresses
            self._merge_memberships()

    async def _leave_when_due(self) -> None:
        await race(self._process.terminated.wait(), self._until_model_changes())
        draining = control.Draining.at_sigterm(self._config.rpc.id)
        if self._process.restarts:
            draining = control.Draining("the cluster serves another model")
        self.gateway.is_leaving = True
        self.channel.notify_all(draining)
        if self._url:
            self._http.end_keep_alive()
            await asyncio.sleep(0 if self._process.restarts else self._lifetime.shutdown_delay_s)
            self._http.leave_port()
            await asyncio.sleep(_LAST_REQUESTS_S)
            self._http.close_used_connections()
        # No instance is left that could finish what it has tokenized for the old model.
        limit_s = 0 if self._process.restarts else self._lifetime.shutdown_timeout_s
        await self._close(limit_s, is_replaced=False)
        self._events.flush()
        if self._records:
            self._records.writer.drain()
        await say_farewell(self.channel, draining)

    async def _until_model_changes(self) -> None:
        gateway = self.gateway
        while not self._process.restarts:
            await asyncio.sleep(_CHECK_MODEL_S)
            if gateway.membership.instances and not gateway.manager.instances:
                with suppress(CallError):
                    reply = await self.channel.call_leader(control.DescribeModel())
                    self._process.restarts = reply["fingerprint"] != self._config.rpc.fingerprint
        log.warning("The cluster serves another model now, so this gateway starts again")

    def _scheduler_addresses(self) -> list[str]:
        return self._schedulers

    def _report(self, event: Event) -> None:
        self._metrics.observe(event)
        super()._report(event)

    def _record(self, call: control.Arrived | control.Recorded) -> None:
        assert self._records
        self._records.take(self._config.rpc.id, call)

    async def _call_admin(self, call: control.Call) -> Any:
        if isinstance(call, control.ShowMetrics):
            if not self._config.observe:
                raise no_metrics()
            return self._metrics.text()
        reply = await super()._call_admin(call)
        if isinstance(call, control.ListInstances):  # Schedulers don't know of each other.
            reply["standby_schedulers"] = [
                admin.ProcessStatus(
                    id=id, state="ready", node=info.node, pid=info.pid, waits_for=None
                )
                for id, hello in self.channel.supervisors.items()
                if id != reply["scheduler"]["id"] and (info := hello.process)
            ]
        return reply
