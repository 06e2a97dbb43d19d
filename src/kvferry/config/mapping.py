"""Configs and profiles: mappings in YAML or JSON."""

import shlex
from collections.abc import Collection
from pathlib import Path

import yaml

from kvferry.config.files import read_text
from kvferry.config.values import Value, closest
from kvferry.protocol.errors import UsageError

_NULLS = ("null", "~")

_Pairs = list[tuple[yaml.Node, yaml.Node]]


def read_mapping(path: Path, known: Collection[str]) -> dict[str, Value]:
    """Read the keys, which may be spelt with `-` or `_`. A `null` is as good as no key.

    Values stay text until their type is known, so YAML can't take the key `0123` for 83.
    """
    return _values(path, _top_level(path), known, _NULLS)


def read_with_sections(
    path: Path,
    known: Collection[str],
    sections: Collection[str],
    known_within: Collection[str],
    skipped: Collection[str] = (),
) -> tuple[dict[str, Value], list[dict[str, Value]]]:
    """Read the top-level keys, and each section's. In a section, Python's `None` is a `null`."""
    flat: _Pairs = []
    within = []
    for key, node in _top_level(path):
        if key_name(key) in skipped:
            continue
        is_section = key_name(key) in sections
        if is_section and isinstance(node, yaml.MappingNode):
            within.append(_values(path, node.value, known_within, (*_NULLS, "none")))
        elif is_section and node.value in ("", *_NULLS):
            within.append({})
        elif isinstance(node, yaml.MappingNode) and key_name(key) not in known:
            names = ", ".join(section.upper() for section in sections)
            raise UsageError(
                f"{_where(path, key)} isn't a known key, or one of the sections {names}."
            )
        else:
            flat.append((key, node))
    return _values(path, flat, known, _NULLS), within


def read_entries(
    path: Path, name: str, known: Collection[str]
) -> list[tuple[str, dict[str, Value]]]:
    """The mappings that are listed under a top-level key, each after its file and line."""
    lists = [(key, node) for key, node in _top_level(path) if key_name(key) == name]
    if not lists:
        return []
    key, node = lists[-1]
    if lists[1:]:
        raise UsageError(f"{_where(path, key)} is given twice.")
    if not (isinstance(node, yaml.SequenceNode) and node.value):
        raise UsageError(f"{_where(path, key)} takes a list, with `- key: value` for each entry.")
    entries = []
    for item in node.value:
        where = f"{path}, line {item.start_mark.line + 1}"
        if not isinstance(item, yaml.MappingNode):
            raise UsageError(f"{where}: an entry of {name} must hold `key: value` pairs.")
        entries.append((where, _values(path, item.value, known, _NULLS)))
    return entries


def _values(
    path: Path, pairs: _Pairs, known: Collection[str], nulls: Collection[str]
) -> dict[str, Value]:
    values: dict[str, Value] = {}
    for key, node in pairs:
        where, name = _where(path, key), key_name(key)
        if name not in known:
            near = closest(name, known) or ""
            hint = near and f" Did you mean {near.upper() if str(key.value).isupper() else near}?"
            raise UsageError(f"{where} isn't a known key.{hint}")
        if name in values:
            raise UsageError(f"{where} is given twice.")
        if isinstance(node, yaml.SequenceNode) and all(n.id == "scalar" for n in node.value):
            values[name] = Value(shlex.join(item.value for item in node.value), where, is_list=True)
        elif not isinstance(node, yaml.ScalarNode):
            raise UsageError(f"{where} takes a single value, or at most a plain list.")
        elif node.style or node.value.lower() not in nulls:
            values[name] = Value(node.value, where)
    return values


def key_name(key: yaml.Node) -> str:
    return str(key.value).strip().lower().replace("-", "_")


def _where(path: Path, key: yaml.Node) -> str:
    return f"{path}, line {key.start_mark.line + 1}: {key.value}"


def compose(path: Path, text: str, *, is_secret: bool = False) -> yaml.Node | None:
    """YAML's own words for a mistake may quote the text, so a secret's error goes without them."""
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON allows tabs where YAML doesn't.
    try:
        root: yaml.Node | None = yaml.compose(text, Loader=yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = _without_quoting(error, text) if is_secret else error.problem
        raise UsageError(f"{path}{line} isn't valid YAML: {problem}.") from None
    except yaml.reader.ReaderError as error:
        number = text.count("\n", 0, error.position) + 1
        raise UsageError(
            f"{path} isn't a text file: line {number} has a control character."
        ) from None
    except (RecursionError, ValueError, OverflowError):
        raise UsageError(f"{path} is nested too deeply, or has an invalid escape.") from None
    return root


def _without_quoting(error: yaml.MarkedYAMLError, text: str) -> str:
    mark, began = error.problem_mark, error.context_mark
    if mark and text[mark.index : mark.index + 1] == "\t":
        return "it has a tab, where only spaces can be"
    since = f" from line {began.line + 1} on" if began and mark and began.line < mark.line else ""
    return f"check the indentation, colons, brackets and quotes{since}"


def _top_level(path: Path) -> _Pairs:
    root = compose(path, read_text(path))
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise UsageError(f"{path} must hold `key: value` lines.")
    return root.value if root else []
