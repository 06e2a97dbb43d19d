"""`kvferry bench engine`."""

import argparse
import logging
import os
from dataclasses import dataclass

from kvferry.cli import results
from kvferry.cli.commands import Commands, add_command
from kvferry.cli.config import options
from kvferry.cli.own_cluster import SMALL_MODEL
from kvferry.cli.tables import console, table
from kvferry.config.bounds import PositiveInt, Text
from kvferry.config.files import user_path, user_program
from kvferry.engines.plan import plan_for_timing
from kvferry.engines.settings import EngineSettings
from kvferry.launcher.settings import ServeSettings
from kvferry.models.settings import ModelSettings
from kvferry.protocol.errors import UsageError
from kvferry.simulator.parallel import workers

log = logging.getLogger(__name__)

_DEFAULTS = {"model": SMALL_MODEL}


@dataclass(frozen=True)
class RaceSettings:
    instances: PositiveInt | None = None
    """How many instances share this machine, as for serve. One runs, on its share of the cores."""

    requests: PositiveInt = 32
    """Requests in the mixed batch."""

    rounds: PositiveInt = 3
    """How often the contenders take turns."""

    gguf: Text | None = None
    """The same model at the same precision, for llama.cpp. Without it, llama.cpp is left out."""

    llama_command: Text = "llama-server"
    """llama.cpp's server program."""

    json: bool = False
    """Print the figures as JSON, not as a table."""


@dataclass(frozen=True)
class BenchEngineSettings:
    model: ModelSettings
    engine: EngineSettings
    benchmark: RaceSettings


def register(commands: Commands) -> None:
    parser = add_command(commands, "engine", bench_engine)
    parser.usage = "kvferry bench engine [MODEL] [flags]"
    options.add_flags(parser, BenchEngineSettings, _DEFAULTS)


def bench_engine(args: argparse.Namespace) -> None:
    """Race the default engine against transformers' generate, and llama.cpp."""
    from kvferry.bench.engine import compare
    from kvferry.bench.llama import LlamaServer

    settings = options.load(BenchEngineSettings, args, os.environ, _DEFAULTS, ServeSettings)
    race = settings.benchmark
    settings.engine.check()
    if settings.engine.engine != EngineSettings.engine:
        raise UsageError(f"bench engine is for --engine {EngineSettings.engine}. Try bench serve.")
    files = _llama_files(race.llama_command, race.gguf) if race.gguf else None
    plan = plan_for_timing(settings.model, settings.engine, race.instances)
    llama = files and LlamaServer(*files, plan.settings.dtype)
    log.info("Racing for %d rounds. On a CPU that takes a few minutes", race.rounds)
    with workers(1) as pool:
        speeds = pool.submit(compare, plan, race.requests, race.rounds, llama).result()

    if race.json:
        results.print_json({"races": speeds})
        return
    rows = [
        (one.requests, name, f"{rate:.1f}", f"{one.times_generate[name]:.2f}")
        for one in speeds
        for name, rate in one.tokens_per_s.items()
    ]
    console.print(table(("requests", "contender", "tokens a second", "times generate"), rows))
    console.print("\nThe targets are 1.2 times generate for one request, and 3 times for 32.")
    if not llama:
        console.print("To race llama.cpp too, give the model in its format as --gguf.")


def _llama_files(command: str, gguf: str) -> tuple[str, str]:
    if not (path := user_path(gguf)).is_file():
        raise UsageError(f"--gguf {gguf} isn't a file.")
    if not (program := user_program(command)):
        raise UsageError(
            f"There is no program {command}. Install llama.cpp, which conda-forge has, and give "
            "its llama-server as --llama-command."
        )
    return program, str(path)
