"""`kvferry serve`."""

import argparse
import asyncio
import logging
import logging.handlers
import os
import signal
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING

from kvferry.cli import options
from kvferry.cli.commands import Commands, add_command
from kvferry.protocol.errors import UsageError
from kvferry.runtime.settings import LogSettings, ServeSettings

if TYPE_CHECKING:
    from kvferry.runtime.server import Server


def register(commands: Commands) -> None:
    parser = add_command(commands, "serve", serve)
    parser.usage = "kvferry serve MODEL [flags]"
    parser.set_defaults(interrupted_exit_code=0)
    options.add_flags(parser, ServeSettings)


def serve(args: argparse.Namespace) -> None:
    """Serve a model on several instances."""
    run_server(make_server(options.load(ServeSettings, args, os.environ)))


def make_server(settings: ServeSettings) -> "Server":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    from kvferry.runtime.server import Server  # The clients start faster without it.

    start_logging(settings.logging)
    return Server(settings)


def run_server(server: "Server", when_ready: Callable[[], Awaitable[None]] | None = None) -> None:
    import uvloop

    async def run() -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, server.stop)
        await server.run(when_ready)

    uvloop.run(run())


def start_logging(settings: LogSettings) -> None:
    handlers: list[logging.Handler] = [logging.StreamHandler()]
    if settings.log_dir:
        folder = Path(settings.log_dir).expanduser()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            file = folder / "kvferry.log"
            handlers.append(logging.handlers.RotatingFileHandler(file, "a", 50 << 20, 4, "utf-8"))
        except OSError as error:
            raise UsageError(f"Can't write to --log-dir {folder}: {error.strerror}.") from None
    logging.basicConfig(
        format="%(asctime)s %(levelname)-7s %(message)s", datefmt="%F %T", handlers=handlers
    )
    logging.getLogger("kvferry").setLevel(settings.log_level.upper())
