"""`kvferry serve`."""

import argparse
import asyncio
import os
import signal
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING

from kvferry.cli.commands import Commands, add_command
from kvferry.cli.config.options import add_flags, load_each
from kvferry.launcher.settings import ServeSettings
from kvferry.observe.logs import set_up_logging

if TYPE_CHECKING:
    from kvferry.launcher.server import Server


def register(commands: Commands) -> None:
    add_flags(parser := add_command(commands, "serve", serve), ServeSettings)
    parser.usage = "kvferry serve MODEL [flags] [-- flags of the engine]"
    parser.set_defaults(interrupted_exit_code=0)


def serve(args: argparse.Namespace) -> None:
    """Serve a model, or the models of a config, on several instances."""
    run_server(make_server(*load_models(args, os.environ)))


def load_models(args: argparse.Namespace, environment: Mapping[str, str]) -> list[ServeSettings]:
    def check(entry: ServeSettings) -> None:
        from kvferry.launcher.checks import check_model  # Slow, and only `models:` needs it yet.

        check_model(entry)

    return list(load_each(ServeSettings, args, environment, check=check).values())


def make_server(*models: ServeSettings) -> "Server":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    from kvferry.launcher.server import prepare_server  # The clients start faster without it.

    set_up_logging(models[0].logging)
    return prepare_server(*models)


def run_server(server: "Server", when_ready: Callable[[], Awaitable[None]] | None = None) -> None:
    import uvloop

    async def run() -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, server.stop)
        await server.run(when_ready)

    uvloop.run(run())
    if server.deployer.is_planning:
        raise KeyboardInterrupt  # A normal exit would wait for its download.
