"""Configs and profiles: flat mappings in YAML or JSON."""

import shlex
from collections.abc import Collection
from pathlib import Path

import yaml

from kvferry.files.text import read_text
from kvferry.files.values import Value, closest
from kvferry.protocol.errors import UsageError


def read_mapping(path: Path, known: Collection[str]) -> dict[str, Value]:
    """Read the keys, which may be spelt with `-` or `_`. A `null` is as good as no key.

    Values stay text until their type is known, so YAML can't take the key `0123` for 83.
    """
    root = _compose(path)
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise UsageError(f"{path} must hold `key: value` lines.")
    values: dict[str, Value] = {}
    for key, node in root.value:
        where = f"{path}, line {key.start_mark.line + 1}: {key.value}"
        name = str(key.value).strip().lower().replace("-", "_")
        if name not in known:
            hint = f" Did you mean {near}?" if (near := closest(name, known)) else ""
            raise UsageError(f"{where} isn't a known key.{hint}")
        if name in values:
            raise UsageError(f"{where} is given twice.")
        if isinstance(node, yaml.SequenceNode) and all(map(_is_scalar, node.value)):
            values[name] = Value(shlex.join(item.value for item in node.value), where, is_list=True)
        elif not _is_scalar(node):
            raise UsageError(f"{where} takes a single value, or at most a plain list.")
        elif node.style or node.value.lower() not in ("null", "~"):
            values[name] = Value(node.value, where)
    return values


def _is_scalar(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode)


def _compose(path: Path) -> yaml.Node | None:
    text = read_text(path)
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON allows tabs where YAML doesn't.
    try:
        root: yaml.Node | None = yaml.compose(text, Loader=yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{path}{line} isn't valid YAML: {error.problem}.") from None
    except yaml.reader.ReaderError:
        raise UsageError(f"{path} isn't a text file.") from None
    return root
