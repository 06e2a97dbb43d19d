"""Playing a gateway: its HTTP server, from an open port to the end of the last stream."""

import asyncio
import logging
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from kvferry.gateway.api.app import make_app
from kvferry.gateway.http.port import bind, url_of
from kvferry.gateway.http.server import HttpServer
from kvferry.gateway.input_processor import InputProcessor
from kvferry.gateway.recorder import Recorder
from kvferry.gateway.request_admin import answer_about_requests
from kvferry.gateway.request_host import SHUTTING_DOWN, Gateway
from kvferry.launcher.process_spec import ProcessSpec
from kvferry.models.tokenizer import Tokenizer
from kvferry.observe.buffer import EventBuffer
from kvferry.processes import loading_for_good, raise_open_file_limit
from kvferry.protocol import control
from kvferry.protocol.errors import counted
from kvferry.protocol.messages import SUPERVISOR, Hello
from kvferry.rpc.control_channel import ControlChannel, give_notice

log = logging.getLogger(__name__)

_GIL_TURN_S = 0.0002
"""While a thread renders a long chat, each of the loop's callbacks waits this long for the GIL."""
_POLL_S = 0.05
_LINKS_WAIT_S = 2.0


async def play_gateway(spec: ProcessSpec, terminated: asyncio.Event) -> None:
    raise_open_file_limit()
    assert spec.plan.vocabulary
    chosen = replace(spec.settings.model, tokenizer=spec.plan.vocabulary.folder)
    with loading_for_good():
        tokenizer = await asyncio.to_thread(Tokenizer, spec.plan.model, chosen)
    host = GatewayHost(spec, tokenizer)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(host.calls.transport.dial(spec.supervisor))
        tasks.create_task(give_notice(terminated, host.calls))
        await host.run(partial(bind, spec.settings.server, shared=True))


class GatewayHost:
    def __init__(self, spec: ProcessSpec, tokenizer: Tokenizer) -> None:
        settings, secret = spec.settings, spec.secret
        self._spec = spec
        self.calls = ControlChannel(spec.hello, self._answer, self._on_link, settings.links, secret)
        self._tell = partial(self.calls.tell, SUPERVISOR)
        recorder = None
        if settings.logging.records:
            recorder = Recorder(
                self._tell, secret, settings.policy.policy, len(spec.plan.assignments)
            )
        self._events = EventBuffer(lambda batch: self._tell(control.Reported(batch)))
        report = self._events.report if settings.observing.observe else None
        self.gateway = Gateway(
            spec.hello, settings.requests, settings.links, secret, recorder, report
        )
        input_processor = InputProcessor(spec.plan, tokenizer, settings.served_name, settings.model)
        app = make_app(
            self.gateway, input_processor, partial(self.calls.ask, SUPERVISOR), settings.server
        )
        self._http = HttpServer(app, settings.server, report)
        self._url: str | None = None
        self._has_membership = asyncio.Event()
        self._closed = asyncio.Event()

    async def run(self, open_port: Callable[[], socket.socket]) -> None:
        """Until cancelled."""
        sys.setswitchinterval(_GIL_TURN_S)
        transport, links = self.gateway.transport, self._spec.settings.links
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(transport.keep_time())
            if links.output_queue == "rayqueue":
                from kvferry.rpc.rayqueue import Inbox

                transport.redirect = (inbox := Inbox(links)).redirect
                tasks.create_task(inbox.run())
            await self._wait_for_links()
            if self.gateway.is_closing:
                return
            self._http.listen(listener := open_port())
            self._url = url_of(self._spec.settings.server, listener, self._spec.host)
            self._tell(control.Listening(self._url))
            await self._http.serve(sockets=[])
            self._closed.set()

    async def _wait_for_links(self) -> None:
        """One that joins a running cluster mustn't take connections only to turn them away."""
        await self._has_membership.wait()
        gateway, deadline = self.gateway, time.monotonic() + _LINKS_WAIT_S
        while gateway.membership.is_open and time.monotonic() < deadline:
            if gateway.manager.instances.keys() >= gateway.membership.instances.keys():
                return
            await asyncio.sleep(_POLL_S)

    async def _answer(self, peer: str, call: control.Call) -> Any:
        match call:
            case control.Membership(scheduler, instances):
                self.gateway.membership = call
                self.gateway.transport.keep(filter(None, (scheduler, *instances.values())))
                self._has_membership.set()
            case control.Close(limit_s, leaves_port):
                if leaves_port:
                    self._http.leave_port()
                await self._close(limit_s)
                self._events.flush()
            case control.Flush():
                self._events.flush()
            case _:
                return await answer_about_requests(self.gateway, call)
        return None

    def _on_link(self, peer: str, hello: Hello | None) -> None:
        if hello and self._url:
            self._tell(control.Listening(self._url))

    async def _close(self, limit_s: float | None) -> None:
        gateway, http = self.gateway, self._http
        if not gateway.is_closing:
            live = counted(len(gateway.manager.live), "request")
            limit = "" if limit_s is None else f", for up to {limit_s:g} s"
            log.info("Shutting down. Waiting for %s%s; a second signal ends the wait", live, limit)
        gateway.is_closing = True
        with suppress(TimeoutError):
            await asyncio.wait_for(http.finish_replies(), limit_s)
        for request in list(gateway.manager.live):
            gateway.close(request, SHUTTING_DOWN)
        http.leave_port()
        http.should_exit = True
        if self._url:
            await self._closed.wait()
