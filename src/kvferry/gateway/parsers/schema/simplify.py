"""Replacing what llguidance lacks for references, objects, arrays and numbers."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import permutations

from kvferry.gateway.parsers.schema.document import (
    Document,
    Shape,
    UndecidedError,
    with_definitions,
)
from kvferry.gateway.parsers.schema.keywords import (
    BOUNDS,
    COMBINERS,
    CONDITIONS,
    CONSTRAINTS,
    OF_STRINGS,
)
from kvferry.gateway.parsers.schema.one_of import replace_one_ofs
from kvferry.gateway.parsers.schema.strings import (
    FORMATS,
    NAME_FORMATS,
    simplify_string,
    without_lookaheads,
)
from kvferry.gateway.parsers.schema.types import Schema

# llguidance spells numbers out in a regular expression, and counts in 32 or 64 bits.
_LARGEST_BOUND = 9 * 10**18
_SMALLEST_BOUND = 1e-30
_LONGEST_STRING = 1 << 31
_MOST_UNIQUE_VALUES = 5
"""Every order of every subset is listed: 326 arrays for five values."""


def simplified(schema: Schema) -> Schema:
    """A schema that llguidance can compile, whose instances all satisfy the given one."""
    document = Document(schema)
    replace_one_ofs(document)
    nodes = list(document.nodes.values())
    for node in nodes:
        for rewrite in (_replace_unevaluated, _replace_property_names, _replace_unique_items):
            with suppress(UndecidedError):
                rewrite(document, node)
    for node in nodes:
        _simplify_counts(node)
        _simplify_bounds(node)
        simplify_string(node)
    return with_definitions(_allow_recursion(document), document.definitions)


def _allow_recursion(document: Document) -> Schema:
    """llguidance refuses recursion through a reference or union with any key beside it that it
    doesn't know, such as `discriminator`, or its own options at the root. Returns the root."""
    nodes = [node for node in document.nodes.values() if node.keys() & COMBINERS]
    for node in nodes:
        for key in node.keys() - CONSTRAINTS:
            del node[key]
    recursions = [node for node in nodes if node.get("$ref") == "#"]
    if not recursions or COMBINERS.isdisjoint(document.root):
        return document.root
    root = document.define(document.root)
    for node in recursions:
        node.update(root)
    return root


def _replace_property_names(document: Document, node: Schema) -> None:
    if "propertyNames" not in node or "unevaluatedProperties" in node:
        return
    shapes = document.shapes([node["propertyNames"]])
    if any(shape.lookup(*CONDITIONS, "oneOf") for shape in shapes):
        return
    others = node.get("additionalProperties", True)
    if all(shape.values is not None and not shape.lookup(*OF_STRINGS) for shape in shapes):
        if "patternProperties" in node:
            return
        values = [value for shape in shapes for value in shape.values or ()]
        # For the keys of an IntEnum, pydantic lists numbers and reads their digits.
        names = [name for kind, name in values if kind == "string"]
        names = names or [str(number) for kind, number in values if kind == "number"]
        others = others if isinstance(others, bool) else document.define(others)
        listed, allowed = node.get("properties", {}), set(names)
        node["properties"] = {name: listed[name] for name in listed if name in allowed}
        node["properties"] |= {name: others for name in names if name not in listed}
        node["additionalProperties"] = False
    elif len(shapes) != 1 or shapes[0].lookup("const", "enum"):
        return
    elif pattern := _name_pattern(shapes[0], node.get("patternProperties", {})):
        if node.get("properties"):
            return
        (values_schema,) = node.get("patternProperties", {}).values() or [others]
        node["patternProperties"] = {pattern: values_schema}
        node["additionalProperties"] = False
    del node["propertyNames"]


def _name_pattern(shape: Shape, beside: Iterable[str]) -> str:
    """One pattern for all that is asked of a name. Empty if nothing is."""
    if "string" not in shape.types:  # zod says so of keys that it reads as numbers.
        if shape.types != {"number"} or beside or shape.lookup("multipleOf", *BOUNDS):
            raise UndecidedError
        return r"^(?:0|-?[1-9]\d*)$"
    patterns = shape.lookup("pattern") or [
        NAME_FORMATS.get(name) for name in shape.lookup("format") if name in FORMATS
    ]
    least, most = (
        max(shape.lookup("minLength"), default=0),
        min(shape.lookup("maxLength"), default=""),
    )
    if not patterns and not least and most == "":
        return ""
    pattern, *more = dict.fromkeys([*patterns, *beside]) or [r"^[\s\S]*$"]
    if pattern is None or more:
        raise UndecidedError
    if not least and most == "":
        single, *conditions = without_lookaheads(pattern)
        return pattern if conditions else single
    if not (run := re.fullmatch(r"\^(\[(?:\\.|[^\]\\])+\]|\\[dwsDWS]|\.)([*+])\$", pattern)):
        raise UndecidedError
    return f"^{run[1]}{{{max(least, int(run[2] == '+'))},{most}}}$"


def _replace_unevaluated(document: Document, node: Schema) -> None:
    if "unevaluatedItems" in node and not node.keys() & (COMBINERS | CONDITIONS):
        node.setdefault("items", node.pop("unevaluatedItems"))
    if "unevaluatedProperties" not in node:
        return
    if node["unevaluatedProperties"] not in (True, {}) and "additionalProperties" not in node:
        shapes = document.shapes([node])
        # Which properties an anyOf evaluates depends on the instance.
        if len(shapes) != 1 or shapes[0].lookup("anyOf", "oneOf"):
            return
        node["properties"] = dict.fromkeys(shapes[0].properties, True) | node.get("properties", {})
        node["additionalProperties"] = node["unevaluatedProperties"]
    del node["unevaluatedProperties"]


def _replace_unique_items(document: Document, node: Schema) -> None:
    if node.get("uniqueItems") is False or node.get("maxItems", 2) < 2:
        node.pop("uniqueItems", None)
    if node.get("uniqueItems") is not True or node.keys() & {"prefixItems", "enum"}:
        return
    shapes = document.shapes([node.get("items", True)])
    values = dict.fromkeys(value for shape in shapes for value in shape.values or ())
    if all(shape.values is not None for shape in shapes) and len(values) <= _MOST_UNIQUE_VALUES:
        items = [item for _, item in values]
        arrays = [
            list(one) for count in range(len(items) + 1) for one in permutations(items, count)
        ]
        document.spend(len(arrays) * (1 + sum(len(str(item)) for item in items) // 16))
        node["enum"] = arrays
        del node["uniqueItems"]


def _simplify_counts(node: Schema) -> None:
    """llguidance can count optional properties only to see that there is one, of those listed."""
    listed, required = node.get("properties", {}), set(node.get("required", ()))
    if node.get("minProperties", math.inf) <= len(required):
        del node["minProperties"]
    if listed.keys() <= required or "patternProperties" in node:
        return
    is_roomy = len(listed) <= node.get("maxProperties", -1)
    if (is_roomy or node.get("minProperties") == 1) and required <= listed.keys():
        if not node.keys() & COMBINERS:
            node.setdefault("additionalProperties", False)
        if is_roomy and node.get("additionalProperties") is False:
            del node["maxProperties"]


def _simplify_bounds(node: Schema) -> None:
    for keyword in node.keys() & BOUNDS.keys():
        sign = BOUNDS[keyword]
        outward = node[keyword] * sign
        if outward > _LARGEST_BOUND:
            node[keyword] = _LARGEST_BOUND * sign
        elif 0 < abs(outward) < _SMALLEST_BOUND:
            node[keyword] = 0 if outward > 0 else -_SMALLEST_BOUND * sign
    if node.get("maxLength", 0) > _LONGEST_STRING:
        node["maxLength"] = _LONGEST_STRING
