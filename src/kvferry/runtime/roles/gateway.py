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

from kvferry.gateway.app import make_app
from kvferry.gateway.gateway import SHUTTING_DOWN, Gateway
from kvferry.gateway.http import HttpServer
from kvferry.gateway.intake import Intake
from kvferry.gateway.recorder import Recorder
from kvferry.gateway.requests import answer_about_requests
from kvferry.links.calls import Calls
from kvferry.observe.buffer import EventBuffer
from kvferry.protocol import questions as q
from kvferry.protocol.messages import SUPERVISOR, Hello
from kvferry.protocol.words import counted
from kvferry.runtime.launch import Launch
from kvferry.runtime.limits import raise_open_file_limit
from kvferry.runtime.loading import loading_for_good
from kvferry.runtime.port import bind, url_of
from kvferry.runtime.roles.notice import give_notice
from kvferry.tokenizer.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_GIL_TURN_S = 0.0002
"""While a thread renders a long chat, each of the loop's callbacks waits this long for the GIL."""
_POLL_S = 0.05
_LINKS_WAIT_S = 2.0


async def play_gateway(launch: Launch, terminated: asyncio.Event) -> None:
    raise_open_file_limit()
    assert launch.plan.vocabulary
    chosen = replace(launch.settings.model, tokenizer=launch.plan.vocabulary.folder)
    with loading_for_good():
        tokenizer = await asyncio.to_thread(Tokenizer, launch.plan.model, chosen)
    host = GatewayHost(launch, tokenizer)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(host.calls.board.dial(launch.supervisor))
        tasks.create_task(give_notice(terminated, host.calls))
        await host.run(partial(bind, launch.settings.server, shared=True))


class GatewayHost:
    def __init__(self, launch: Launch, tokenizer: Tokenizer) -> None:
        settings, secret = launch.settings, launch.secret
        self._launch = launch
        self.calls = Calls(launch.hello, self._answer, self._on_link, settings.links, secret)
        self._tell = partial(self.calls.tell, SUPERVISOR)
        recorder = None
        if settings.logging.records:
            recorder = Recorder(self._tell, secret, settings.policy.policy, len(launch.plan.seats))
        self._events = EventBuffer(lambda batch: self._tell(q.Reported(batch)))
        report = self._events.report if settings.observing.observe else None
        self.gateway = Gateway(
            launch.hello, settings.requests, settings.links, secret, recorder, report
        )
        intake = Intake(launch.plan, tokenizer, settings.served_name, settings.model)
        app = make_app(self.gateway, intake, partial(self.calls.ask, SUPERVISOR), settings.server)
        self._http = HttpServer(app, settings.server, report)
        self._url: str | None = None
        self._has_directory = asyncio.Event()
        self._closed = asyncio.Event()

    async def run(self, open_port: Callable[[], socket.socket]) -> None:
        """Until cancelled."""
        sys.setswitchinterval(_GIL_TURN_S)
        board, links = self.gateway.board, self._launch.settings.links
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(board.keep_time())
            if links.output_queue == "rayqueue":
                from kvferry.links.rayqueue import Inbox

                board.detour = (inbox := Inbox(links)).detour
                tasks.create_task(inbox.run())
            await self._wait_for_links()
            if self.gateway.is_closing:
                return
            self._http.listen(listener := open_port())
            self._url = url_of(self._launch.settings.server, listener, self._launch.host)
            self._tell(q.Listening(self._url))
            await self._http.serve(sockets=[])
            self._closed.set()

    async def _wait_for_links(self) -> None:
        """One that joins a running cluster mustn't take connections only to turn them away."""
        await self._has_directory.wait()
        gateway, deadline = self.gateway, time.monotonic() + _LINKS_WAIT_S
        while gateway.directory.is_open and time.monotonic() < deadline:
            if gateway.ledgers.instances.keys() >= gateway.directory.instances.keys():
                return
            await asyncio.sleep(_POLL_S)

    async def _answer(self, peer: str, question: q.Question) -> Any:
        match question:
            case q.Directory(scheduler, instances):
                self.gateway.directory = question
                self.gateway.board.keep(filter(None, (scheduler, *instances.values())))
                self._has_directory.set()
            case q.Close(limit_s, leaves_port):
                if leaves_port:
                    self._http.leave_port()
                await self._close(limit_s)
                self._events.flush()
            case q.Flush():
                self._events.flush()
            case _:
                return await answer_about_requests(self.gateway, question)
        return None

    def _on_link(self, peer: str, hello: Hello | None) -> None:
        if hello and self._url:
            self._tell(q.Listening(self._url))

    async def _close(self, limit_s: float | None) -> None:
        gateway, http = self.gateway, self._http
        if not gateway.is_closing:
            live = counted(len(gateway.ledgers.live), "request")
            limit = "" if limit_s is None else f", for up to {limit_s:g} s"
            log.info("Shutting down. Waiting for %s%s; a second signal ends the wait", live, limit)
        gateway.is_closing = True
        with suppress(TimeoutError):
            await asyncio.wait_for(http.finish_replies(), limit_s)
        for request in list(gateway.ledgers.live):
            gateway.close(request, SHUTTING_DOWN)
        http.leave_port()
        http.should_exit = True
        if self._url:
            await self._closed.wait()
