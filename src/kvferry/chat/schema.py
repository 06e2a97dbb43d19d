"""Rewriting a client's JSON Schema into one that llguidance can enforce."""

from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]

_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
_FORMATS |= {"uri"}
_HOLD_SCHEMAS = {"items", "prefixItems", "additionalProperties", "anyOf", "allOf", "oneOf"}
_NAME_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_ALLOW_MORE = {"additionalProperties", "patternProperties", "anyOf", "allOf", "oneOf", "$ref"}


def simplified(schema: Schema) -> Schema:
    """An equal or slightly narrower schema. What can't be enforced is left in place."""
    result: Schema = _rewritten(schema, _simplify)
    return result


def closed(schema: Schema) -> Schema:
    """Objects that list their properties get no others."""
    result: Schema = _rewritten(schema, _close)
    return result


def _simplify(node: Schema) -> None:
    if isinstance(node.get("format"), str) and node["format"] not in _FORMATS:
        del node["format"]
    if node.get("propertyNames") == {"type": "string"}:
        del node["propertyNames"]


def _close(node: Schema) -> None:
    listed, required = node.get("properties"), node.get("required", [])
    if not isinstance(listed, dict) or not isinstance(required, list) or node.keys() & _ALLOW_MORE:
        return
    if all(isinstance(name, str) and name in listed for name in required):
        node["additionalProperties"] = False


def _rewritten(part: Any, change: Callable[[Schema], None]) -> Any:
    if isinstance(part, list):
        return [_rewritten(item, change) for item in part]
    if not isinstance(part, dict):
        return part
    node = dict(part)
    for key, value in part.items():
        if key in _HOLD_SCHEMAS:
            node[key] = _rewritten(value, change)
        elif key in _NAME_SCHEMAS and isinstance(value, dict):
            node[key] = {name: _rewritten(child, change) for name, child in value.items()}
    change(node)
    return node
