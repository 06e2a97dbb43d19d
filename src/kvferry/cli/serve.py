"""`kvferry serve`."""

import asyncio
import signal
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from kvferry.cli.commands import Commands
from kvferry.cli.config.options import add_with_settings
from kvferry.launcher.settings import ServeSettings
from kvferry.observe.logs import set_up_logging

if TYPE_CHECKING:
    from kvferry.launcher.server import Server


def register(commands: Commands) -> None:
    parser = add_with_settings(commands, "serve", serve, ServeSettings)
    parser.usage = "kvferry serve MODEL [flags] [-- flags of the engine]"
    parser.set_defaults(interrupted_exit_code=0)


def serve(settings: ServeSettings) -> None:
    """Serve a model on several instances."""
    run_server(make_server(settings))


def make_server(settings: ServeSettings) -> "Server":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    from kvferry.launcher.server import prepare_server  # The clients start faster without it.

    set_up_logging(settings.logging)
    return prepare_server(settings)


def run_server(server: "Server", when_ready: Callable[[], Awaitable[None]] | None = None) -> None:
    import uvloop

    async def run() -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, server.stop)
        await server.run(when_ready)

    uvloop.run(run())
