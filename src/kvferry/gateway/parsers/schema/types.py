"""JSON's types, and which of them a schema allows, for formats in which a value shows none."""

from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
EVERY_TYPE = frozenset(_JSON_TYPES.values())
KINDS = EVERY_TYPE - {"integer"}
"""The types that share no value: an integer is a number."""

_MOST_PARTS = 256
"""The most parts of a schema to look at for one value, since that runs on the event loop."""


def json_type(value: Any) -> str:
    return _JSON_TYPES[type(value)]


def resolve(root: Schema, reference: Any) -> Any:
    """The part of `root` that a `$ref` points to, or None."""
    is_local = isinstance(reference, str) and reference.split("/")[0] == "#"
    return follow(root, reference[1:]) if is_local else None


def follow(part: Any, pointer: str) -> Any:
    """What a JSON pointer leads to from `part`, or None."""
    try:
        for step in unquote(pointer).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            part = part[int(key) if isinstance(part, list) else key]
    except (LookupError, TypeError, ValueError):
        return None
    return part


def argument_types(root: Schema, key: str) -> frozenset[str]:
    objects = _parts(root, [root])
    listed = [p[key] for o in objects if isinstance(p := o.get("properties"), dict) and key in p]
    return types_of(root, listed or [one.get("additionalProperties") for one in objects])


def types_of(root: Schema, schemas: list[Any]) -> frozenset[str]:
    """The types that any of `schemas` names. If they name none, every type."""
    found: set[Any] = set()
    for part in _parts(root, schemas):
        values = [part["const"]] if "const" in part else part.get("enum")
        if isinstance(values, list):
            found.update(map(json_type, values))
        elif isinstance(types := part.get("type"), list | str):
            found.update(map(str, types) if isinstance(types, list) else [types])
        if part.get("nullable") is True and found:
            found.add("null")
    return EVERY_TYPE.intersection(found) or EVERY_TYPE


def _parts(root: Schema, schemas: list[Any]) -> list[Schema]:
    """The schemas, and those that they refer to or combine."""
    parts = [schema for schema in schemas if isinstance(schema, dict)]
    for part in parts:
        lists = (part.get(keyword) for keyword in ("anyOf", "oneOf", "allOf"))
        inner = [one for items in lists if isinstance(items, list) for one in items[:_MOST_PARTS]]
        more = [one for one in (resolve(root, part.get("$ref")), *inner) if isinstance(one, dict)]
        parts += more[: max(0, _MOST_PARTS - len(parts))]
    return parts
