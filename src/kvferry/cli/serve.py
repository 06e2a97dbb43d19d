"""`kvferry serve`."""

import argparse
import asyncio
import os
import signal
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from kvferry.cli.commands import Commands, add_command
from kvferry.cli.config import options
from kvferry.launcher.settings import ServeSettings
from kvferry.observe.logs import set_up_logging

if TYPE_CHECKING:
    from kvferry.launcher.server import Server


def register(commands: Commands) -> None:
    parser = add_command(commands, "serve", serve)
    parser.usage = "kvferry serve MODEL [flags] [-- flags of the engine]"
    parser.set_defaults(interrupted_exit_code=0)
    options.add_flags(parser, ServeSettings)


def serve(args: argparse.Namespace) -> None:
    """Serve a model on several instances."""
    run_server(make_server(options.load(ServeSettings, args, os.environ)))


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
