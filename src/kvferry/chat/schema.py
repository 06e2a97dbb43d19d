"""Rewriting a client's JSON Schema into one that llguidance can enforce.

A rewrite keeps a schema's meaning or narrows it a little. What can't be rewritten, and what is
malformed, stays as it is, so that llguidance refuses it by name.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import combinations, permutations
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]
_Value = tuple[str, Any]
"""A scalar with its JSON type, as Python takes `True` for 1."""

_TYPES = frozenset({"null", "boolean", "number", "string", "array", "object"})
_TYPE_OF = {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string"}

_COMBINERS = {"$ref", "allOf", "anyOf", "oneOf"}
_CONDITIONS = {"not", "if", "then", "else", "contains"}
_DEPENDENCIES = {"dependencies", "dependentRequired", "dependentSchemas"}
_OF_OTHER_NAMES = {"additionalProperties", "patternProperties", "unevaluatedProperties"}
_OF_OBJECTS = _OF_OTHER_NAMES | {"properties", "required", "propertyNames", "minProperties"}
_OF_ITEMS = {"items", "prefixItems", "additionalItems", "unevaluatedItems"}
_OF_STRINGS = {"pattern", "format", "minLength", "maxLength"}
_OF_STRUCTURE = _OF_OBJECTS | _OF_ITEMS | _CONDITIONS | _DEPENDENCIES | {"const", "enum"}
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_COUNTS = {f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties")}
_CONSTRAINTS = {*_COMBINERS, *_OF_STRUCTURE, *_OF_STRINGS, *_BOUNDS, *_COUNTS}
_CONSTRAINTS |= {"type", "multipleOf", "uniqueItems", "$dynamicRef", "$recursiveRef"}

_HOLD_BY_NAME = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_HOLD_SCHEMAS = (_COMBINERS - {"$ref"}) | _CONDITIONS | _OF_ITEMS | _OF_OTHER_NAMES
_HOLD_SCHEMAS |= {"propertyNames"}
_DROPPED = {"$schema", "$id", "$anchor", "$defs", "definitions", "x-guidance"}
"""They serve references, which we resolve, or would change how llguidance reads the rest."""
_EXPECTED: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("properties", "patternProperties"), dict),
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems", "required", "enum"), list),
    **dict.fromkeys(("$ref", "pattern", "format"), str),
    **dict.fromkeys((*_BOUNDS, *_COUNTS), (int, float)),
    "type": (str, list),
}

# llguidance spells numbers out in a regular expression, and counts in 32 or 64 bits.
_LARGEST_BOUND = 9 * 10**18
_SMALLEST_BOUND = 1e-30
_LONGEST_STRING = 1 << 31
_MOST_UNIQUE_VALUES = 5
"""Every order of every subset is listed: 326 arrays for five values."""
_MOST_REFERENCES_DEEP = 40


def simplified(schema: Schema) -> Schema:
    """A schema that llguidance can compile, whose instances all satisfy the given one."""
    document = _Document(schema)
    _replace_one_ofs(document)
    nodes = list(document.nodes.values())
    for node in nodes:
        for rewrite in (_replace_unevaluated, _replace_property_names, _replace_unique_items):
            with suppress(_UndecidedError):
                rewrite(document, node)
    for node in nodes:
        _simplify_counts(node)
        _simplify_bounds(node)
        _simplify_string(node)
    return _with_definitions(_allow_recursion(document), document.definitions)


def closed(schema: Schema) -> Schema:
    """Objects that only list their properties get no others, as no function takes others."""
    document = _Document(schema | {"nullable": False})  # Arguments are never null.
    # Closing the branches of a oneOf would let in what used to match two of them.
    _replace_one_ofs(document)
    return _Closer(document).result()


class _UndecidedError(Exception):
    """A part is malformed or cyclic, or understanding it takes too long."""


@dataclass
class _Shape:
    """One way to satisfy a schema: nodes that all apply, and some of what follows from them."""

    nodes: list[Schema]
    types: frozenset[str] = _TYPES
    values: list[_Value] | None = None
    properties: dict[str, list[Any]] = field(default_factory=dict)
    required: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        for node in self.nodes:
            names = _as_list(node.get("type", list(_TYPES)))
            self.types &= {"number" if name == "integer" else name for name in names}
            listed = [node["const"]] if "const" in node else node.get("enum")
            if listed is not None and all(type(value) in _TYPE_OF for value in listed):
                known = set(self.values or ())
                values = dict.fromkeys((_TYPE_OF[type(value)], value) for value in listed)
                self.values = [value for value in values if self.values is None or value in known]
            for name, child in node.get("properties", {}).items():
                self.properties.setdefault(name, []).append(child)
            self.required.update(node.get("required", ()))
        if self.values is not None:
            self.values = [value for value in self.values if value[0] in self.types]
            self.types &= {kind for kind, _ in self.values}

    def said(self, *keywords: str) -> list[Any]:
        return [node[key] for node in self.nodes for key in keywords if key in node]

    def schemas_of(self, name: str) -> list[Any]:
        """Some of those that the property's value must satisfy."""
        return [
            node.get("properties", {}).get(
                name, "patternProperties" in node or node.get("additionalProperties", True)
            )
            for node in self.nodes
        ]


class _Document:
    """A copy to rewrite in place. All that is referred to is moved into one table of definitions,
    so that no rewrite breaks a pointer."""

    def __init__(self, schema: Schema) -> None:
        self.nodes: dict[int, Schema] = {}
        """The well-formed parts of the copy, by their ids."""
        self.definitions: dict[str, Any] = {}
        """By reference."""
        self._steps_left = 100_000
        self._source = schema
        self._bases: dict[int, Schema] = {}
        self._named: dict[str, Schema] = {}
        self._copies: dict[int, Schema] = {}
        self._references = {id(schema): "#"}
        self._waiting: list[tuple[str, Any]] = []
        self._find_names(schema, schema)
        self.root: Schema = self._copy(schema)
        while self._waiting:
            reference, target = self._waiting.pop()
            self.definitions[reference] = self._copy(target)
        for reference, node in self.definitions.items():
            if id(node) in self.nodes:  # It may also stand where it was written.
                self.definitions[reference] = self._add(dict(node))
                node.clear()
                node["$ref"] = reference

    def target(self, reference: str) -> Any:
        return self.root if reference == "#" else self.definitions.get(reference)

    def define(self, part: Any) -> Schema:
        """A reference to `part`, which can be repeated where `part` would take too much room."""
        return self._add({"$ref": _define(self.definitions, "value", part)})

    def spend(self, steps: int) -> None:
        """References can multiply the work, so a schema earns it by its size."""
        if steps > self._steps_left:
            self._steps_left = 0
            raise _UndecidedError
        self._steps_left -= steps

    def shapes(self, parts: Iterable[Any], beside: Sequence[Schema] = ()) -> list[_Shape]:
        """The ways to satisfy all of `parts`."""
        shapes = []
        for nodes in self._all_of([list(beside)], parts, 0):
            for node in nodes:
                self.spend(_size(node))
            shapes.append(_Shape(nodes))
        return [shape for shape in shapes if shape.types]

    def _all_of(
        self, ways: list[list[Schema]], parts: Iterable[Any], depth: int
    ) -> list[list[Schema]]:
        for part in parts:
            self.spend(1)
            if isinstance(part, bool):
                ways = ways if part else []
                continue
            if id(part) not in self.nodes or depth > _MOST_REFERENCES_DEEP:
                raise _UndecidedError
            self.spend(sum(map(len, ways)))
            ways = [[*way, part] for way in ways]
            if "$ref" in part:
                ways = self._all_of(ways, [self.target(part["$ref"])], depth + 1)
            ways = self._all_of(ways, part.get("allOf", ()), depth + 1)
            for branches in (part[key] for key in ("anyOf", "oneOf") if key in part):
                ways = [way for one in branches for way in self._all_of(ways, [one], depth + 1)]
        return ways

    def _add(self, node: Schema) -> Schema:
        self.nodes[id(node)] = node
        return node

    def _find_names(self, part: Any, base: Schema) -> None:
        if not isinstance(part, dict) or id(part) in self._bases:
            return
        if isinstance(name := part.get("$id"), str):
            self._named[name.removesuffix("#")] = part
            base = base if name.startswith("#") else part
        if isinstance(anchor := part.get("$anchor"), str):
            self._named[f"#{anchor}"] = part
        self._bases[id(part)] = base
        _mapped(part, lambda _, child: self._find_names(child, base))

    def _copy(self, part: Any) -> Any:
        if not _is_well_formed(part):
            return part
        if id(part) in self._copies:
            return self._copies[id(part)]
        kept = {key: value for key, value in part.items() if key not in _DROPPED}
        if "$ref" in kept:
            kept["$ref"] = self._refer(kept["$ref"], self._bases.get(id(part), self._source))
        node = self._add(_mapped(kept, lambda _, child: self._copy(child)))
        _modernize(node)
        node.pop("nullable", None)
        if part.get("nullable") is True:  # OpenAPI's
            node = self._add({"anyOf": [node, self._add({"type": "null"})]})
        self._steps_left += 8 * _size(node)
        self._copies[id(part)] = node
        return node

    def _refer(self, reference: str, base: Schema) -> str:
        address, _, pointer = reference.partition("#")
        target: Any = self._named.get(address) if address else base
        if pointer and not pointer.startswith("/"):
            target = self._named.get(f"#{pointer}")
        for step in unquote(pointer).split("/")[1:]:
            try:
                name = step.replace("~1", "/").replace("~0", "~")
                target = target[int(name) if isinstance(target, list) else name]
            except (LookupError, TypeError, ValueError):
                return reference
        if not isinstance(target, dict | bool):
            return reference
        if id(target) not in self._references:
            ours = _define(self.definitions, reference.rpartition("/")[2], None)
            self._references[id(target)] = ours
            self._waiting.append((ours, target))
        return self._references[id(target)]


def _is_well_formed(part: Any) -> bool:
    """As far as the rewrites rely on it."""
    return (
        isinstance(part, dict)
        and all(isinstance(value, _EXPECTED.get(key, object)) for key, value in part.items())
        and all(isinstance(name, str) for name in part.get("required", ()))
        and all(isinstance(name, str) for name in _as_list(part.get("type", [])))
    )


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _size(node: Schema) -> int:
    """Long names count for more, as a rewrite may repeat them."""
    listed = [*node.get("properties", ()), *node.get("required", ()), *node.get("enum", ())]
    texts = [one for one in (*listed, node.get("const"), node.get("pattern")) if type(one) is str]
    return 1 + len(node) + len(listed) + sum(map(len, texts)) // 16


def _mapped(node: Schema, change: Callable[[str, Any], Any]) -> Schema:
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


def _define(definitions: dict[str, Any], name: str, part: Any) -> str:
    # llguidance takes only what a URI may hold, and pydantic's names have brackets and accents.
    reference = "#/$defs/" + re.sub(r"[^A-Za-z0-9_-]", "_", name[:100])
    while reference in definitions:
        reference += f"-{len(definitions)}"
    definitions[reference] = part
    return reference


def _with_definitions(root: Schema, definitions: dict[str, Any]) -> Schema:
    by_name = {key.rpartition("/")[2]: part for key, part in definitions.items()}
    return root | {"$defs": by_name} if by_name else dict(root)


def _modernize(node: Schema) -> None:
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


# oneOf becomes anyOf once no instance of a branch can match another branch.

_Edit = tuple[Schema, str, Any]
"""A node, a keyword, and what to add to it."""


def _replace_one_ofs(document: _Document) -> None:
    # No edit is made before every proof is done, as a proof must be about the client's schema.
    proven = []
    for node in document.nodes.values():
        if node.get("oneOf"):
            with suppress(_UndecidedError):
                proven.append((node, _separating_edits(document, node)))
    tags: dict[int, dict[str, None]] = {}
    for node, edits in proven:
        if "anyOf" in node:
            union = {"anyOf": node.pop("oneOf")}
            document.nodes[id(union)] = union
            node["allOf"] = [*node.get("allOf", ()), union]
        else:
            node["anyOf"] = node.pop("oneOf")
        for edited, keyword, addition in edits:
            if keyword == "required":
                tags.setdefault(id(edited), {})[addition] = None
            elif keyword == "properties":
                edited.setdefault(keyword, {})[addition] = False
            else:
                edited[keyword] = addition
    for key, names in tags.items():
        node = document.nodes[key]
        node["required"] = list(dict.fromkeys([*node.get("required", ()), *names]))


def _separating_edits(document: _Document, node: Schema) -> list[_Edit]:
    edits: list[_Edit] = []
    own: Schema = {key: node[key] for key in ("type", "properties", "required") if key in node}
    branches = [document.shapes([branch], [own]) for branch in node["oneOf"]]
    shapes = [shape for branch in branches for shape in branch]
    types = _TYPES
    if any(shape.types == _TYPES for shape in shapes) and all(
        "object" in shape.types and (shape.properties or shape.required) for shape in shapes
    ):  # Authors leave out the type of what is plainly an object.
        edits.append((node, "type", "object"))
        types = frozenset({"object"})
    for kind in sorted(types):
        rivals = [[shape for shape in branch if kind in shape.types] for branch in branches]
        if sum(map(bool, rivals)) < 2 or _share_no_value(rivals, kind):
            continue
        if kind == "object" and (tags := _required_tags(document, node, rivals)) is not None:
            edits += tags
            continue
        present = [pair for pair in zip(node["oneOf"], rivals, strict=True) if pair[1]]
        for (one, ones), (other, others) in combinations(present, 2):
            if not _are_disjoint(document, ones, others, {kind}, 0):
                if kind != "object":
                    raise _UndecidedError
                edits += _exclusions(document, one, ones, others)
                edits += _exclusions(document, other, others, ones)
    return edits


def _share_no_value(branches: list[list[_Shape]], kind: str | None = None) -> bool:
    seen: set[_Value] = set()
    for shapes in branches:
        if any(shape.values is None for shape in shapes):
            return False
        values = {v for shape in shapes for v in shape.values or () if kind in (None, v[0])}
        if values & seen:
            return False
        seen |= values
    return True


def _required_tags(
    document: _Document, union: Schema, branches: list[list[_Shape]]
) -> list[_Edit] | None:
    """If a property tells the branches apart, it is required even where it has a default."""
    shapes = [shape for branch in branches for shape in branch]
    common = [name for name in shapes[0].properties if all(name in s.properties for s in shapes)]
    hint = union.get("discriminator")
    declared = hint.get("propertyName") if isinstance(hint, dict) else None
    for name in sorted(common, key=lambda name: (name != declared, name not in shapes[0].required)):
        tags = [
            [tag for shape in branch for tag in document.shapes(shape.properties[name])]
            for branch in branches
        ]
        if all(tags) and _share_no_value(tags):
            # It goes beside the property, as llguidance can't add to a recursive reference.
            listers = (
                next(node for node in reversed(shape.nodes) if name in node.get("properties", ()))
                for shape in shapes
                if name not in shape.required
            )
            edits: list[_Edit] = [(node, "required", name) for node in listers]
            if all(id(node) in document.nodes for node, _, _ in edits):
                return edits
    return None


def _exclusions(
    document: _Document, branch: Any, shapes: list[_Shape], others: list[_Shape]
) -> Iterator[_Edit]:
    """Forbid in `branch` something that each of `others` needs and that it has no use for."""
    document.spend(sum(_size(node) for shape in shapes + others for node in shape.nodes))
    used = {name for shape in shapes for name in shape.required}
    # A shape's first node is what stands beside the oneOf, and is every branch's.
    used |= {name for s in shapes for node in s.nodes[1:] for name in node.get("properties", ())}
    for other in others:
        if id(branch) not in document.nodes or not (names := other.required - used):
            raise _UndecidedError
        yield branch, "properties", min(names)


def _are_disjoint(
    document: _Document, ones: list[_Shape], others: list[_Shape], types: Iterable[str], depth: int
) -> bool:
    def differ(one: _Shape, other: _Shape, kind: str) -> bool:
        document.spend(1 + sum(map(_size, one.nodes + other.nodes)))
        if kind not in one.types & other.types or _share_no_value([[one], [other]], kind):
            return True
        if kind != "object":
            return _ends_before(one, other, kind) or _ends_before(other, one, kind)
        return depth < 4 and any(
            _are_disjoint(
                document,
                document.shapes(one.schemas_of(name)),
                document.shapes(other.schemas_of(name)),
                _TYPES,
                depth + 1,
            )
            for name in sorted(one.required | other.required)
        )

    return all(
        differ(one, other, kind)
        for one in ones
        for other in others
        for kind in one.types & {*types}
    )


def _ends_before(one: _Shape, other: _Shape, kind: str) -> bool:
    """Whether all of one's numbers or lengths are below the other's."""
    if kind in ("string", "array"):
        what = "Length" if kind == "string" else "Items"
        longest = min(one.said(f"max{what}"), default=math.inf)
        return bool(longest < max(other.said(f"min{what}"), default=0))
    if kind != "number":
        return False
    highest = min(one.said("maximum", "exclusiveMaximum"), default=math.inf)
    lowest = max(other.said("minimum", "exclusiveMinimum"), default=-math.inf)
    excluded = one.said("exclusiveMaximum") + other.said("exclusiveMinimum")
    return bool(highest < lowest or (highest == lowest and highest in excluded))


# References, objects, arrays and numbers.


def _allow_recursion(document: _Document) -> Schema:
    """llguidance refuses recursion through a reference or union with any key beside it that it
    doesn't know, such as `discriminator`, or its own options at the root. Returns the root."""
    nodes = [node for node in document.nodes.values() if node.keys() & _COMBINERS]
    for node in nodes:
        for key in node.keys() - _CONSTRAINTS:
            del node[key]
    recursions = [node for node in nodes if node.get("$ref") == "#"]
    if not recursions or _COMBINERS.isdisjoint(document.root):
        return document.root
    root = document.define(document.root)
    for node in recursions:
        node.update(root)
    return root


def _replace_property_names(document: _Document, node: Schema) -> None:
    if "propertyNames" not in node or "unevaluatedProperties" in node:
        return
    shapes = document.shapes([node["propertyNames"]])
    if any(shape.said(*_CONDITIONS, "oneOf") for shape in shapes):
        return
    others = node.get("additionalProperties", True)
    if all(shape.values is not None and not shape.said(*_OF_STRINGS) for shape in shapes):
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
    elif len(shapes) != 1 or shapes[0].said("const", "enum"):
        return
    elif pattern := _name_pattern(shapes[0], node.get("patternProperties", {})):
        if node.get("properties"):
            return
        (values_schema,) = node.get("patternProperties", {}).values() or [others]
        node["patternProperties"] = {pattern: values_schema}
        node["additionalProperties"] = False
    del node["propertyNames"]


def _name_pattern(shape: _Shape, beside: Iterable[str]) -> str:
    """One pattern for all that is asked of a name. Empty if nothing is."""
    if "string" not in shape.types:  # zod says so of keys that it reads as numbers.
        if shape.types != {"number"} or beside or shape.said("multipleOf", *_BOUNDS):
            raise _UndecidedError
        return r"^(?:0|-?[1-9]\d*)$"
    patterns = shape.said("pattern") or [
        _NAME_FORMATS.get(name) for name in shape.said("format") if name in _FORMATS
    ]
    least, most = max(shape.said("minLength"), default=0), min(shape.said("maxLength"), default="")
    if not patterns and not least and most == "":
        return ""
    pattern, *more = dict.fromkeys([*patterns, *beside]) or [r"^[\s\S]*$"]
    if pattern is None or more:
        raise _UndecidedError
    if not least and most == "":
        single, *conditions = _without_lookaheads(pattern)
        return pattern if conditions else single
    if not (run := re.fullmatch(r"\^(\[(?:\\.|[^\]\\])+\]|\\[dwsDWS]|\.)([*+])\$", pattern)):
        raise _UndecidedError
    return f"^{run[1]}{{{max(least, int(run[2] == '+'))},{most}}}$"


def _replace_unevaluated(document: _Document, node: Schema) -> None:
    if "unevaluatedItems" in node and not node.keys() & (_COMBINERS | _CONDITIONS):
        node.setdefault("items", node.pop("unevaluatedItems"))
    if "unevaluatedProperties" not in node:
        return
    if node["unevaluatedProperties"] not in (True, {}) and "additionalProperties" not in node:
        shapes = document.shapes([node])
        # Which properties an anyOf evaluates depends on the instance.
        if len(shapes) != 1 or shapes[0].said("anyOf", "oneOf"):
            return
        node["properties"] = dict.fromkeys(shapes[0].properties, True) | node.get("properties", {})
        node["additionalProperties"] = node["unevaluatedProperties"]
    del node["unevaluatedProperties"]


def _replace_unique_items(document: _Document, node: Schema) -> None:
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
        if not node.keys() & _COMBINERS:
            node.setdefault("additionalProperties", False)
        if is_roomy and node.get("additionalProperties") is False:
            del node["maxProperties"]


def _simplify_bounds(node: Schema) -> None:
    for keyword in node.keys() & _BOUNDS.keys():
        sign = _BOUNDS[keyword]
        outward = node[keyword] * sign
        if outward > _LARGEST_BOUND:
            node[keyword] = _LARGEST_BOUND * sign
        elif 0 < abs(outward) < _SMALLEST_BOUND:
            node[keyword] = 0 if outward > 0 else -_SMALLEST_BOUND * sign
    if node.get("maxLength", 0) > _LONGEST_STRING:
        node["maxLength"] = _LONGEST_STRING


# Strings.

_DATE = (
    r"[1-9]\d{3}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])"
    r"|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
    r"|[1-9]\d(?:0[48]|[2468][048]|[13579][26])-02-29"
)
_TIME = r"(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:\.\d+)?(?:Z|[+-](?:[01]\d|2[0-3]):[0-5]\d)"
_HOST = r"(?:[a-zA-Z0-9]+(?:-[a-zA-Z0-9]+)*\.)+[a-zA-Z]{2,}"
_BYTE = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_NAME_FORMATS = {
    "date": f"^(?:{_DATE})$",
    "time": f"^{_TIME}$",
    "date-time": f"^(?:{_DATE})T{_TIME}$",
    "email": rf"^[\w+-]+(?:\.[\w+-]+)*@{_HOST}$",
    "hostname": f"^{_HOST}$",
    "ipv4": rf"^{_BYTE}(?:\.{_BYTE}){{3}}$",
    "uri": rf"^[a-z]+://{_HOST}(?::\d{{1,4}})?(?:/[\w.~/?=&+-]*)?$",
    "uuid": r"^[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$",
}
"""llguidance has formats for values, but only patterns for names."""
_FORMATS = {*_NAME_FORMATS, "duration", "ipv6"}

_CLOCK = r"T(?:\d+H(?:\d+M)?(?:SECONDS)?|\d+M(?:SECONDS)?|SECONDS)".replace(
    "SECONDS", r"\d+(?:[.,]\d+)?S"
)
_ZOD_PATTERNS = {
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$": (  # noqa: E501
        r"^(?:[\w'+-]+\.)*[\w'+-]*[\w+-]@(?:[A-Za-z0-9][A-Za-z0-9-]*\.)+[A-Za-z]{2,}$"
    ),
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$": (  # noqa: E501
        rf"^P(?:\d+W|(?:\d+Y(?:\d+M)?(?:\d+D)?|\d+M(?:\d+D)?|\d+D)(?:{_CLOCK})?|{_CLOCK})$"
    ),
    r"^[A-Z]{2}(?!00|01|99)\d{2}[A-Z0-9]{11,30}$": (
        r"^[A-Z]{2}(?:0[2-9]|[1-8]\d|9[0-8])[A-Z0-9]{11,30}$"
    ),
}
"""Its email address, duration and IBAN, each without lookaheads."""
_PYDANTIC_DECIMAL = re.compile(
    re.escape(r"^(?!^[-+.]*$)[+-]?0*(?:")
    + r"(?P<whole>\\d\{0,\d+\})\|\(\?=(?P<digits>[^()]+)\)(?P<fraction>[^()|]+)\)"
)
_COMPLEMENTS = {
    r"\.": r"^(?:[^.]|$)",
    r".*\.\.": r"^\.?(?:[^.]+\.)*[^.]*$",
    r"^[-+.]*$": r"[^-+.]",
    r"\s*$": r"\S",
    "$": r"[\s\S]",
}
"""For the `x` of a leading `(?!x)`, a pattern that asks the same."""
_TOKEN = re.compile(
    r"\\[pPux]\{[\w=]*+\}|\\.|\[\^\]|\[\^?\]?(?:\\.|[^\]\\])*+\]?"
    r"|\{(?:\d++,?\d*+|,\d++)\}|\(\?[=!]|.",
    re.DOTALL,
)
_RUST_TOKENS = {"[^]": r"[\s\S]", "{": r"\{", r"\<": "<", r"\>": ">", r"\Z": "$", r"\0": r"\x00"}


def _simplify_string(node: Schema) -> None:
    pattern = node.get("pattern", "")
    # A format is only a hint, but llguidance refuses one that it doesn't know. And zod says "time"
    # beside a pattern that forbids the offset which that format requires.
    is_local_time = node.get("format") == "time" and pattern[:1] + pattern[-1:] == "^$"
    if node.get("format") not in _FORMATS or is_local_time:
        node.pop("format", None)
    if pattern:
        node["pattern"], *more = _without_lookaheads(pattern)
        if more:
            node["allOf"] = [*node.get("allOf", ()), *({"pattern": one} for one in more)]


def _without_lookaheads(pattern: str) -> list[str]:
    """Patterns in Rust's syntax that must all match. A leading lookahead is just one more."""
    if decimal := _PYDANTIC_DECIMAL.fullmatch(pattern):
        # pydantic doesn't anchor the whole numbers, so its pattern lets any text pass.
        number = f"^[+-]?0*(?:{decimal['whole']}$|{decimal['fraction']})"
        return [number, f"^[+-]?0*{decimal['digits']}", r"\d"]
    tokens = [_rust_token(token) for token in _TOKEN.findall(_ZOD_PATTERNS.get(pattern, pattern))]
    whole, conditions = "".join(tokens), []
    depth, start = 0, 1
    for index, token in enumerate(tokens):
        depth += token.startswith("(") - (token == ")")
        if depth == 0 and token == "|":
            return [whole]
        if depth == 0 and token == ")" and tokens[0] == "^" and tokens[start] in ("(?=", "(?!"):
            body = "".join(tokens[start + 1 : index])
            condition = f"^(?:{body})" if tokens[start] == "(?=" else _COMPLEMENTS.get(body)
            if condition is None or tokens[index + 1 : index + 2] in (["?"], ["*"]):
                return [whole]
            conditions.append(condition)
            start = index + 1
    return ["^" + "".join(tokens[start:]), *conditions] if conditions else [whole]


def _rust_token(token: str) -> str:
    """JavaScript and Python take literally what has a meaning in Rust."""
    if token in _RUST_TOKENS or not token.startswith("[") or "[:" in token:
        return _RUST_TOKENS.get(token, token)
    escaped = re.sub(r"(\\.)|([\[&~])", lambda found: found[1] or f"\\{found[2]}", token[1:])
    return f"[{escaped}"


# Closing objects.


class _Role(Enum):
    """What else applies to the same value as a node."""

    WHOLE = auto()
    """Nothing that speaks of properties or items, so it may be closed."""
    PART = auto()
    """Nodes with other properties, so only the values of its own may be closed."""
    UNTOUCHED = auto()
    """Nodes that speak of the same values, or negate it."""


class _Closer:
    """A definition is copied once for each role that it has."""

    def __init__(self, document: _Document) -> None:
        self._document = document
        self._definitions: dict[str, Any] = {}
        self._references = {("#", _Role.WHOLE): "#"}
        self._waiting: list[tuple[str, _Role]] = []

    def result(self) -> Schema:
        root = self._copy(self._document.root, _Role.WHOLE)
        while self._waiting:
            reference, role = key = self._waiting.pop()
            target = self._document.target(reference)
            self._definitions[self._references[key]] = self._copy(target, role)
        return _with_definitions(root, self._definitions)

    def _copy(self, part: Any, role: _Role) -> Any:
        if id(part) not in self._document.nodes:
            return part
        names = None
        if role is _Role.WHOLE and not _only_delegates(part):
            role = _Role.UNTOUCHED
            with suppress(_UndecidedError):
                is_plain = _COMBINERS.isdisjoint(part)  # Such a node is closed whatever was spent.
                shapes = [_Shape([part])] if is_plain else self._document.shapes([part])
                names = _listed_names(shapes)
                role = _Role.UNTOUCHED if any(map(_overlaps, shapes)) else _Role.PART
        roles = dict.fromkeys(("allOf", "anyOf"), role)
        if role is not _Role.UNTOUCHED:
            roles |= dict.fromkeys(("properties", *_OF_OTHER_NAMES, *_OF_ITEMS), _Role.WHOLE)
        node = _mapped(part, lambda key, child: self._copy(child, roles.get(key, _Role.UNTOUCHED)))
        if "$ref" in node and self._document.target(node["$ref"]) is not None:
            node["$ref"] = self._refer(node["$ref"], role)
        if names is not None and _OF_OTHER_NAMES.isdisjoint(node):
            node["properties"] = dict.fromkeys(names, True) | node.get("properties", {})
            node["additionalProperties"] = False
        return node

    def _refer(self, reference: str, role: _Role) -> str:
        if (key := (reference, role)) not in self._references:
            self._references[key] = _define(self._definitions, reference.rpartition("/")[2], None)
            self._waiting.append(key)
        return self._references[key]


def _only_delegates(node: Schema) -> bool:
    """Whether each of its subschemas has the value to itself."""
    count = ("$ref" in node) + ("anyOf" in node) + len(node.get("allOf", ()))
    return count <= 1 and "oneOf" not in node and not node.keys() & _OF_STRUCTURE


def _listed_names(shapes: list[_Shape]) -> list[str] | None:
    """The properties of an object, or None if it may have others."""
    objects = [shape for shape in shapes if "object" in shape.types]
    names = {
        name: None
        for shape in objects
        for name, schemas in shape.properties.items()
        if False not in schemas
    }
    for shape in objects:
        if (
            not any(map(_is_list_of_properties, shape.said("properties")))
            or any(others is not False for others in shape.said(*_OF_OTHER_NAMES))
            or shape.said("propertyNames", "const", "enum", *_CONDITIONS, *_DEPENDENCIES)
            or not shape.required <= names.keys()
            or max(shape.said("minProperties"), default=0) > len(names)
        ):
            return None
    return list(names) if objects else None


def _is_list_of_properties(properties: Schema) -> bool:
    """Not if it only forbids some."""
    return not properties or any(child is not False for child in properties.values())


def _overlaps(shape: _Shape) -> bool:
    """Whether two schemas may describe one inner object, which neither may then close."""

    def count(schemas: Iterable[Any]) -> int:
        inner = _OF_OBJECTS | _OF_ITEMS | _COMBINERS
        return sum(isinstance(one, dict) and not inner.isdisjoint(one) for one in schemas)

    if shape.values is None and shape.said("const", "enum", *_CONDITIONS):
        return True
    by_pattern = [one for schemas in shape.said("patternProperties") for one in schemas.values()]
    speakers = [node for node in shape.nodes if node.keys() & {"properties", *_OF_OTHER_NAMES}]
    unnamed = count(by_pattern) + (len(speakers) > 1) * count(shape.said("additionalProperties"))
    return (
        unnamed + max(map(count, shape.properties.values()), default=0) > 1
        or sum(not _OF_ITEMS.isdisjoint(node) for node in shape.nodes) > 1
    )
