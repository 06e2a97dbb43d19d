"""The keywords of JSON Schema by what they speak of, and what can be told from one node alone."""

from collections.abc import Callable
from typing import Any

from kvferry.gateway.parsers.schema.types import Schema

COMBINERS = {"$ref", "allOf", "anyOf", "oneOf"}
CONDITIONS = {"not", "if", "then", "else", "contains"}
DEPENDENCIES = {"dependencies", "dependentRequired", "dependentSchemas"}
OF_OTHER_NAMES = {"additionalProperties", "patternProperties", "unevaluatedProperties"}
OF_OBJECTS = OF_OTHER_NAMES | {"properties", "required", "propertyNames", "minProperties"}
OF_ITEMS = {"items", "prefixItems", "additionalItems", "unevaluatedItems"}
OF_STRINGS = {"pattern", "format", "minLength", "maxLength"}
OF_STRUCTURE = OF_OBJECTS | OF_ITEMS | CONDITIONS | DEPENDENCIES | {"const", "enum"}
BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_COUNTS = {f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties")}
CONSTRAINTS = {*COMBINERS, *OF_STRUCTURE, *OF_STRINGS, *BOUNDS, *_COUNTS}
CONSTRAINTS |= {"type", "multipleOf", "uniqueItems", "$dynamicRef", "$recursiveRef"}

_HOLD_BY_NAME = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_HOLD_SCHEMAS = (COMBINERS - {"$ref"}) | CONDITIONS | OF_ITEMS | OF_OTHER_NAMES
_HOLD_SCHEMAS |= {"propertyNames"}
DROPPED = {"$schema", "$id", "$anchor", "$defs", "definitions", "x-guidance"}
"""They serve references, which we resolve, or would change how llguidance reads the rest."""
_EXPECTED: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("properties", "patternProperties"), dict),
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems", "required", "enum"), list),
    **dict.fromkeys(("$ref", "pattern", "format"), str),
    **dict.fromkeys((*BOUNDS, *_COUNTS), (int, float)),
    "type": (str, list),
}


def is_well_formed(part: Any) -> bool:
    """Checks only what the rewrites rely on."""
    return (
        isinstance(part, dict)
        and all(isinstance(value, _EXPECTED.get(key, object)) for key, value in part.items())
        and all(isinstance(name, str) for name in part.get("required", ()))
        and all(isinstance(name, str) for name in as_list(part.get("type", [])))
    )


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def size(node: Schema) -> int:
    """Long names count for more, as a rewrite may repeat them."""
    listed = [*node.get("properties", ()), *node.get("required", ()), *node.get("enum", ())]
    texts = [one for one in (*listed, node.get("const"), node.get("pattern")) if type(one) is str]
    return 1 + len(node) + len(listed) + sum(map(len, texts)) // 16


def mapped(node: Schema, change: Callable[[str, Any], Any]) -> Schema:
    """A copy with its subschemas changed. Names of properties, and values, are no subschemas."""
    copy = dict(node)
    for key, value in node.items():
        if key in _HOLD_BY_NAME and isinstance(value, dict):
            copy[key] = {name: change(key, child) for name, child in value.items()}
        elif key in _HOLD_SCHEMAS and isinstance(value, list):
            copy[key] = [change(key, child) for child in value]
        elif key in _HOLD_SCHEMAS:
            copy[key] = change(key, value)
    return copy


def modernize(node: Schema) -> None:
    """Put older drafts' forms, and the negations that have another spelling, into one form."""
    if isinstance(node.get("items"), list) and "prefixItems" not in node:
        node["prefixItems"], node["items"] = node["items"], node.get("additionalItems", True)
    node.pop("additionalItems", None)
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    match node.get("not"):
        case dict(negated) if not negated:
            node["allOf"] = [False]
        case True:
            node["allOf"] = [False]
        case {"required": [str(name)], **rest} if not rest and node.get("type") in (None, "object"):
            node["type"] = "object"
            node["properties"] = node.get("properties", {}) | {name: False}
        case False:
            pass
        case _:
            return
    del node["not"]
