"""The argument parser, and declaring a command."""

import argparse
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

from kvferry.protocol.errors import UsageError


class CommandParser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, **options)
        self.lazy_help: dict[argparse.Action, Callable[[], str]] = {}
        """Help texts that are slow to get, and so are only computed for --help."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")

    def format_help(self) -> str:
        for action, describe in self.lazy_help.items():
            action.help = describe().replace("%", "%%")
        return super().format_help()


Commands: TypeAlias = "argparse._SubParsersAction[CommandParser]"


def add_command(
    commands: Commands, name: str, run: Callable[[argparse.Namespace], None]
) -> CommandParser:
    """Add a command that calls `run`, whose docstring is the command's help."""
    parser = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
    parser.set_defaults(run=run)
    return parser
