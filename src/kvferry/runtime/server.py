"""The whole server, from a model's name to an open port and back."""

import asyncio
import logging
import socket
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import uvicorn

from kvferry.engines.plan import engine_kind
from kvferry.gateway.app import make_app
from kvferry.gateway.gateway import Gateway
from kvferry.gateway.intake import Intake
from kvferry.gateway.recorder import Recorder
from kvferry.gateway.settings import GatewaySettings
from kvferry.models.model import find_model
from kvferry.policy.choose import make_policy
from kvferry.protocol.errors import Failure, UsageError
from kvferry.protocol.messages import VERSION, Hello
from kvferry.runtime.limits import raise_open_file_limit
from kvferry.runtime.settings import ServeSettings
from kvferry.runtime.supervisor import Supervisor
from kvferry.tokenizer.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_BACKLOG = 4096
_LAST_WRITES_S = 2
_IDLE_CONNECTION_S = 75
"""Longer than clients and proxies keep one, so that they never reuse one that we are closing."""


class Server:
    def __init__(self, settings: ServeSettings) -> None:
        """Does the slow, blocking part of starting: downloads, and loading the tokenizer."""
        self._settings = settings
        settings.engine.check()
        self._policy = make_policy(settings.policy.policy, settings.scheduling)
        raise_open_file_limit()
        self._listener = _bind(settings.server)
        host, port = settings.server.host, self._listener.getsockname()[1]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

        chosen = settings.model
        model = find_model(chosen.model, chosen.revision, with_code=chosen.trust_remote_code)
        log.info("Loading the tokenizer")
        tokenizer = Tokenizer(model, chosen)
        kind = engine_kind(settings.engine)
        instances = settings.cluster.instances
        self._plan = kind.plan(model, settings.engine, instances, tokenizer.vocabulary)
        self._fingerprint = kind.fingerprint(self._plan)
        self.served_name = settings.server.served_model_name or chosen.model
        self._intake = Intake(self._plan, tokenizer, self.served_name, chosen)
        hello = Hello(VERSION, self._fingerprint, "gateway")
        records, seats = settings.logging.records, len(self._plan.seats)
        recorder = Recorder(records, settings.policy.policy, seats) if records else None
        self._gateway = Gateway(hello, settings.requests, settings.links, recorder)
        self._stopping = asyncio.Event()
        self._hurried = False

    def stop(self) -> None:
        """Let streams finish, and end. Asked twice, don't wait for them."""
        self._hurried = self._stopping.is_set()
        self._stopping.set()

    async def run(self, when_ready: Callable[[], Awaitable[None]] | None = None) -> None:
        """Serve until stopped."""
        with tempfile.TemporaryDirectory(prefix="kvferry-", ignore_cleanup_errors=True) as folder:
            try:
                await self._serve(Path(folder), when_ready)
            except ExceptionGroup as group:
                first: Exception = group
                while isinstance(first, ExceptionGroup):
                    first = first.exceptions[0]
                raise first from None

    async def _serve(self, folder: Path, when_ready: Callable[[], Awaitable[None]] | None) -> None:
        gateway, settings = self._gateway, self._settings
        supervisor = Supervisor(
            self._plan, self._fingerprint, settings, self._policy, gateway, folder
        )
        config = uvicorn.Config(
            make_app(gateway, self._intake, supervisor, settings.server),
            log_config=None,
            access_log=False,
            lifespan="off",
            backlog=_BACKLOG,
            timeout_keep_alive=_IDLE_CONNECTION_S,
            timeout_graceful_shutdown=_LAST_WRITES_S,
        )
        http = _Http(config)

        async def open_when_ready() -> None:
            await supervisor.all_ready.wait()
            gateway.start_accepting()
            count = len(gateway.ledgers.instances)
            log.info("Serving %s on %d instances at %s", self.served_name, count, self.url)
            if when_ready:
                await when_ready()

        async with asyncio.TaskGroup() as tasks:
            serving = tasks.create_task(http.serve([self._listener]))
            cluster = tasks.create_task(supervisor.run())
            clock = tasks.create_task(gateway.board.keep_time())
            opening = tasks.create_task(open_when_ready())
            await self._stopping.wait()
            opening.cancel()
            await self._let_streams_finish(http)
            http.should_exit = True
            await serving
            cluster.cancel()
            clock.cancel()

    async def _let_streams_finish(self, http: uvicorn.Server) -> None:
        live, limit_s = self._gateway.ledgers.live, self._settings.cluster.shutdown_timeout_s
        self._gateway.closed_because = why = "The server is shutting down."
        log.info("Shutting down. %d requests have %g s to finish", len(live), limit_s)
        deadline = time.monotonic() + limit_s
        replies = http.server_state.tasks  # A reply outlives its ledger if the client is slow.
        while replies and not self._hurried and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        for request in list(live):
            self._gateway.close(request, Failure("shutting_down", why))


class _Http(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """Uvicorn would close the port at a signal, but /ready has yet to say 503."""
        return nullcontext()


def _bind(settings: GatewaySettings) -> socket.socket:
    """Done first, so that a port in use is found before a download rather than after."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        raise UsageError(
            f"Can't listen on {settings.host} port {settings.port}: {error.strerror}. "
            "Choose another --host or --port."
        ) from None
