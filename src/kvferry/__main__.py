"""The `kvferry` command."""

import argparse
import logging
import os
import sys
from importlib.metadata import version
from typing import NoReturn

from kvferry.cli import admin, demo, fuzz, profile, serve, simulate
from kvferry.cli.config import reference
from kvferry.cli.config.options import spell_out_engine_args
from kvferry.protocol.errors import CommandError, UsageError


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: object) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, **options)  # type: ignore[arg-type]

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def make_parser(command: str | None = None) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = _Parser(
        prog="kvferry",
        description="Many instances of a language model as one OpenAI-compatible server.",
    )
    parser.add_argument("--version", action="version", version=version("kvferry"))
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for module in (serve, demo, admin, simulate, profile, fuzz, reference):
        module.register(commands)
    if command not in commands.choices:  # So a server never imports the benchmarks.
        from kvferry.bench.commands import register

        register(commands)
    return parser


def main() -> NoReturn:
    logging.basicConfig(format="%(asctime)s %(levelname)-7s %(message)s", datefmt="%F %T")
    logging.getLogger("kvferry").setLevel(logging.INFO)
    try:
        parser = make_parser(*sys.argv[1:2])
        args = parser.parse_args(spell_out_engine_args(sys.argv[1:]))
        if "run" in args:
            args.run(args)
        else:
            parser.print_help()
        sys.stdout.flush()
    except (UsageError, CommandError) as error:
        print(f"kvferry: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt:
        # A normal exit would wait for downloads that are still running.
        logging.shutdown()
        os._exit(getattr(args, "interrupted_exit_code", 130))
    except BrokenPipeError:
        os._exit(141)
    sys.exit(0)


if __name__ == "__main__":
    main()
