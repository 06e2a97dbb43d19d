"""Flags, environment and config file into one checked value.

A command's settings are a dataclass of groups, each a dataclass of settings. A setting's flag,
variable, key and help all come from its one declaration there.
"""

import argparse
import ast
import inspect
import logging
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, dataclass, fields
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

from kvferry.cli.config.llumnix import Translation
from kvferry.cli.config.llumnix_keys import RULES, SECTIONS
from kvferry.config.files import user_path
from kvferry.config.mapping import read_mapping, read_with_sections
from kvferry.config.values import Value, closest
from kvferry.launcher.settings import ServeSettings
from kvferry.protocol.errors import UsageError

log = logging.getLogger(__name__)

T = TypeVar("T")

_PREFIX = "KVFERRY_"
_POSITIONAL = "model"
_SERVICE_LINK = re.compile(
    r"\w*_(SERVICE_(HOST|PORT\w*)=|PORT=(tcp|udp|sctp)://|PORT_\d+_(TCP|UDP|SCTP)\w*=)"
)
"""Kubernetes sets these in every pod, for each Service whose name begins with kvferry."""
_NONE: Mapping[str, str] = {}


@dataclass(frozen=True)
class Setting:
    group: str
    name: str
    type: Any
    default: Any
    help: str

    @property
    def flag(self) -> str:
        return "MODEL" if self.name == _POSITIONAL else "--" + self.name.replace("_", "-")

    def spell(self, value: Value) -> str:
        """As on a command line, for a log."""
        if self.type is bool:
            return self.flag if value.parse(bool) else self.flag.replace("--", "--no-")
        return f"{self.flag} {'***' if self.name.endswith('_key') else shlex.quote(value.text)}"


def settings_of(shape: Any) -> Iterator[Setting]:
    for group in fields(shape):
        members: Any = group.type
        helps = _docstrings(members)
        for field in fields(members):
            owners = field.metadata.get("for")
            help = f"[{', '.join(owners)}] {helps[field.name]}" if owners else helps[field.name]
            yield Setting(group.name, field.name, field.type, field.default, help)


def add_flags(
    parser: argparse.ArgumentParser, shape: type, defaults: Mapping[str, str] = _NONE
) -> None:
    parser.add_argument("--config", metavar="FILE", help="A YAML file of settings, keyed as flags.")
    parser.epilog = f"A flag beats {_PREFIX}* in the environment, which beats --config."
    groups = {group.name: parser.add_argument_group(group.name) for group in fields(shape)}
    for setting in settings_of(shape):
        default = defaults.get(setting.name, setting.default)
        shown = "" if default in (None, MISSING, ()) else f" (default: {default})"
        help, add = (setting.help + shown).replace("%", "%%"), groups[setting.group].add_argument
        if setting.name == _POSITIONAL:
            add(setting.name, nargs="?", metavar=setting.flag, help=help)
        elif setting.type is bool:
            add(setting.flag, action=argparse.BooleanOptionalAction, help=help)
        elif get_origin(setting.type) is Literal:
            add(setting.flag, metavar="|".join(get_args(setting.type)), help=help)
        else:
            action = "append" if get_origin(setting.type) is tuple else "store"
            metavar = setting.name.rpartition("_")[2].upper()
            add(setting.flag, action=action, metavar=metavar, help=help)


def spell_out_engine_args(argv: list[str]) -> list[str]:
    """What follows `--` in a command that serves is short for `--engine-args`."""
    if argv[:1] not in (["serve"], ["demo"]) or "--" not in argv:
        return argv
    cut = argv.index("--")
    return [*argv[:cut], f"--engine-args={shlex.join(argv[cut + 1 :])}"]


def load(
    shape: type[T],
    args: argparse.Namespace,
    environment: Mapping[str, str],
    defaults: Mapping[str, str] = _NONE,
    beside: type | None = None,
) -> T:
    """`defaults` are the command's own, in place of the declared ones.

    It can share a config with the command whose settings are `beside`, and skips that one's keys.
    """
    known = {setting.name: setting for setting in settings_of(shape)}
    tolerated = {*known, *(setting.name for setting in settings_of(beside or shape))}
    config = args.config or environment.get(f"{_PREFIX}CONFIG")
    values = _from_environment(environment, tolerated)
    for name, setting in known.items():
        if (given := getattr(args, name)) is not None:
            values[name] = _from_flag(setting, given)
    if config and ServeSettings in (shape, beside):
        values = _under_serves_config(values, user_path(config), tolerated, known)
    elif config:
        values = read_mapping(user_path(config), tolerated) | values
    values = {name: Value(text, known[name].flag) for name, text in defaults.items()} | values

    groups: dict[str, dict[str, Any]] = {}
    for name, setting in known.items():
        members = groups.setdefault(setting.group, {})
        if name in values:
            members[name] = values[name].parse(setting.type)
        elif setting.default is MISSING:
            raise UsageError(f"{setting.flag} is missing. {setting.help}")
    types: dict[str, Any] = {group.name: group.type for group in fields(shape)}  # type: ignore[arg-type]
    return shape(**{group: types[group](**members) for group, members in groups.items()})


def _from_flag(setting: Setting, given: object) -> Value:
    if not isinstance(given, list):
        return Value(str(given), setting.flag)
    join = " ".join if get_args(setting.type)[0] is str else shlex.join
    return Value(join(given), setting.flag, is_list=True)


def _under_serves_config(
    given: dict[str, Value], path: Path, tolerated: set[str], known: Mapping[str, Setting]
) -> dict[str, Value]:
    """Add what the file says. It may have Llumnix's sections, which our own keys beat."""
    flat, sections = read_with_sections(path, tolerated, SECTIONS, RULES)
    if not sections:
        return flat | given
    translation = Translation(sections, given := flat | given)
    for warning in translation.warnings:
        log.warning("%s", warning)
    flags = [
        known[name].spell(value) for name, value in translation.values.items() if name in known
    ]
    log.info("Llumnix's settings in %s come to: %s", path, " ".join(flags) or "nothing")
    if "policy" in known:
        log.info("%s", translation.describe_policy())
    return translation.values | given


def _from_environment(environment: Mapping[str, str], known: set[str]) -> dict[str, Value]:
    values = {}
    for variable, text in environment.items():
        if not variable.startswith(_PREFIX) or _SERVICE_LINK.match(f"{variable}={text}"):
            continue
        name = variable.removeprefix(_PREFIX).lower()
        if name in known:
            values[name] = Value(text, variable)
        # Other commands and programs share the prefix, so only a near miss is a mistake.
        elif near := closest(name, known, cutoff=0.85):
            raise UsageError(f"{variable} isn't a setting. Did you mean {_PREFIX}{near.upper()}?")
    return values


@cache
def _docstrings(group: type) -> dict[str, str]:
    """The string that stands under each field, which Python itself discards."""
    (definition,) = ast.parse(inspect.getsource(group)).body
    assert isinstance(definition, ast.ClassDef)
    found = {}
    for pair in pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                found[name] = " ".join(text.split())
    return found
