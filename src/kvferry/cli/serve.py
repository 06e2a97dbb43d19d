"""`kvferry serve`."""

import argparse
import asyncio
import logging
import logging.handlers
import os
import signal
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from kvferry.cli import options
from kvferry.cli.commands import Commands, add_command
from kvferry.files.text import user_path
from kvferry.protocol.errors import UsageError
from kvferry.runtime.settings import LogSettings, ServeSettings

if TYPE_CHECKING:
    from kvferry.runtime.server import Server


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
    from kvferry.runtime.server import Server  # The clients start faster without it.

    _set_up_logging(settings.logging)
    return Server(settings)


def run_server(server: "Server", when_ready: Callable[[], Awaitable[None]] | None = None) -> None:
    import uvloop

    async def run() -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, server.stop)
        await server.run(when_ready)

    uvloop.run(run())


def _set_up_logging(settings: LogSettings) -> None:
    logging.getLogger("kvferry").setLevel(settings.log_level.upper())
    if settings.log_dir:
        folder = user_path(settings.log_dir)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            file = logging.handlers.RotatingFileHandler(
                folder / "kvferry.log", "a", 50 << 20, 4, "utf-8"
            )
        except OSError as error:
            raise UsageError(f"Can't write to --log-dir {folder}: {error.strerror}.") from None
        file.setFormatter(logging.root.handlers[0].formatter)
        logging.root.addHandler(file)
