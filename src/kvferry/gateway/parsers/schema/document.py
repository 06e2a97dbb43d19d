"""A schema that is being rewritten, and the ways in which its parts can be satisfied."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvferry.gateway.parsers.schema.keywords import (
    DROPPED,
    as_list,
    is_well_formed,
    mapped,
    modernize,
    size,
)
from kvferry.gateway.parsers.schema.types import KINDS, Schema, follow, json_type

Value = tuple[str, Any]
"""A scalar with its JSON type, as Python takes `True` for 1."""


_MOST_REFERENCES_DEEP = 40


class UndecidedError(Exception):
    """A part is malformed or cyclic, or understanding it takes too long."""


@dataclass
class Shape:
    """One way to satisfy a schema: nodes that all apply, and some of what follows from them."""

    nodes: list[Schema]
    types: frozenset[str] = KINDS
    values: list[Value] | None = None
    properties: dict[str, list[Any]] = field(default_factory=dict)
    required: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        for node in self.nodes:
            names = as_list(node.get("type", list(KINDS)))
            self.types &= set(map(_kind, names))
            listed = [node["const"]] if "const" in node else node.get("enum")
            if listed is not None and not any(isinstance(value, list | dict) for value in listed):
                known = set(self.values or ())
                values = dict.fromkeys((_kind(json_type(value)), value) for value in listed)
                self.values = [value for value in values if self.values is None or value in known]
            for name, child in node.get("properties", {}).items():
                self.properties.setdefault(name, []).append(child)
            self.required.update(node.get("required", ()))
        if self.values is not None:
            self.values = [value for value in self.values if value[0] in self.types]
            self.types &= {kind for kind, _ in self.values}

    def lookup(self, *keywords: str) -> list[Any]:
        return [node[key] for node in self.nodes for key in keywords if key in node]

    def schemas_of(self, name: str) -> list[Any]:
        """Some of those that the property's value must satisfy."""
        return [
            node.get("properties", {}).get(
                name, "patternProperties" in node or node.get("additionalProperties", True)
            )
            for node in self.nodes
        ]


class Document:
    """A copy to rewrite in place. All that is referred to is moved into one table of definitions,
    so that no rewrite breaks a pointer."""

    def __init__(self, schema: Schema) -> None:
        self.nodes: dict[int, Schema] = {}
        """The well-formed parts of the copy, by their ids."""
        self.definitions: dict[str, Any] = {}
        """The parts that are referred to, by their references."""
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
        return self._add({"$ref": define(self.definitions, "value", part)})

    def spend(self, steps: int) -> None:
        """References can multiply the work, so a schema earns it by its size."""
        if steps > self._steps_left:
            self._steps_left = 0
            raise UndecidedError
        self._steps_left -= steps

    def shapes(self, parts: Iterable[Any], beside: Sequence[Schema] = ()) -> list[Shape]:
        """The ways to satisfy all of `parts`."""
        shapes = []
        for nodes in self._all_of([list(beside)], parts, 0):
            for node in nodes:
                self.spend(size(node))
            shapes.append(Shape(nodes))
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
                raise UndecidedError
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
        mapped(part, lambda _, child: self._find_names(child, base))

    def _copy(self, part: Any) -> Any:
        if not is_well_formed(part):
            return part
        if id(part) in self._copies:
            return self._copies[id(part)]
        kept = {key: value for key, value in part.items() if key not in DROPPED}
        if "$ref" in kept:
            kept["$ref"] = self._refer(kept["$ref"], self._bases.get(id(part), self._source))
        node = self._add(mapped(kept, lambda _, child: self._copy(child)))
        modernize(node)
        node.pop("nullable", None)
        if part.get("nullable") is True:  # OpenAPI's
            node = self._add({"anyOf": [node, self._add({"type": "null"})]})
        self._steps_left += 8 * size(node)
        self._copies[id(part)] = node
        return node

    def _refer(self, reference: str, base: Schema) -> str:
        address, _, pointer = reference.partition("#")
        target: Any = self._named.get(address) if address else base
        if pointer and not pointer.startswith("/"):
            target = self._named.get(f"#{pointer}")
        target = follow(target, pointer)
        if not isinstance(target, dict | bool):
            return reference
        if id(target) not in self._references:
            ours = define(self.definitions, reference.rpartition("/")[2], None)
            self._references[id(target)] = ours
            self._waiting.append((ours, target))
        return self._references[id(target)]


def define(definitions: dict[str, Any], name: str, part: Any) -> str:
    # llguidance takes only what a URI may hold, and pydantic's names have brackets and accents.
    reference = "#/$defs/" + re.sub(r"[^A-Za-z0-9_-]", "_", name[:100])
    while reference in definitions:
        reference += f"-{len(definitions)}"
    definitions[reference] = part
    return reference


def with_definitions(root: Schema, definitions: dict[str, Any]) -> Schema:
    by_name = {key.rpartition("/")[2]: part for key, part in definitions.items()}
    return root | {"$defs": by_name} if by_name else dict(root)


def _kind(type: str) -> str:
    return "number" if type == "integer" else type
