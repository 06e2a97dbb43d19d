"""Closing a tool's objects, so that a call has no field that its schema lacks."""

from collections.abc import Iterable
from contextlib import suppress
from enum import Enum, auto
from typing import Any

from kvferry.gateway.parsers.schema.document import (
    Document,
    Shape,
    UndecidedError,
    define,
    with_definitions,
)
from kvferry.gateway.parsers.schema.keywords import (
    COMBINERS,
    CONDITIONS,
    DEPENDENCIES,
    OF_ITEMS,
    OF_OBJECTS,
    OF_OTHER_NAMES,
    OF_STRUCTURE,
    mapped,
)
from kvferry.gateway.parsers.schema.one_of import replace_one_ofs
from kvferry.gateway.parsers.schema.types import Schema


def closed(schema: Schema) -> Schema:
    """Objects that only list their properties get no others, as no function takes others."""
    document = Document(schema | {"nullable": False})  # Arguments are never null.
    # Closing the branches of a oneOf would let in what used to match two of them.
    replace_one_ofs(document)
    return _Closer(document).result()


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

    def __init__(self, document: Document) -> None:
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
        return with_definitions(root, self._definitions)

    def _copy(self, part: Any, role: _Role) -> Any:
        if id(part) not in self._document.nodes:
            return part
        names = None
        if role is _Role.WHOLE and not _only_delegates(part):
            role = _Role.UNTOUCHED
            with suppress(UndecidedError):
                is_plain = COMBINERS.isdisjoint(part)  # Such a node is closed whatever was spent.
                shapes = [Shape([part])] if is_plain else self._document.shapes([part])
                names = _listed_names(shapes)
                role = _Role.UNTOUCHED if any(map(_overlaps, shapes)) else _Role.PART
        roles = dict.fromkeys(("allOf", "anyOf"), role)
        if role is not _Role.UNTOUCHED:
            roles |= dict.fromkeys(("properties", *OF_OTHER_NAMES, *OF_ITEMS), _Role.WHOLE)
        node = mapped(part, lambda key, child: self._copy(child, roles.get(key, _Role.UNTOUCHED)))
        if "$ref" in node and self._document.target(node["$ref"]) is not None:
            node["$ref"] = self._refer(node["$ref"], role)
        if names is not None and OF_OTHER_NAMES.isdisjoint(node):
            node["properties"] = dict.fromkeys(names, True) | node.get("properties", {})
            node["additionalProperties"] = False
        return node

    def _refer(self, reference: str, role: _Role) -> str:
        if (key := (reference, role)) not in self._references:
            self._references[key] = define(self._definitions, reference.rpartition("/")[2], None)
            self._waiting.append(key)
        return self._references[key]


def _only_delegates(node: Schema) -> bool:
    """Whether each of its subschemas has the value to itself."""
    count = ("$ref" in node) + ("anyOf" in node) + len(node.get("allOf", ()))
    return count <= 1 and "oneOf" not in node and not node.keys() & OF_STRUCTURE


def _listed_names(shapes: list[Shape]) -> list[str] | None:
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
            not any(map(_is_list_of_properties, shape.lookup("properties")))
            or any(others is not False for others in shape.lookup(*OF_OTHER_NAMES))
            or shape.lookup("propertyNames", "const", "enum", *CONDITIONS, *DEPENDENCIES)
            or not shape.required <= names.keys()
            or max(shape.lookup("minProperties"), default=0) > len(names)
        ):
            return None
    return list(names) if objects else None


def _is_list_of_properties(properties: Schema) -> bool:
    """`properties` that only forbids some names is no such list."""
    return not properties or any(child is not False for child in properties.values())


def _overlaps(shape: Shape) -> bool:
    """Whether two schemas may describe one inner object, which neither may then close."""

    def count(schemas: Iterable[Any]) -> int:
        inner = OF_OBJECTS | OF_ITEMS | COMBINERS
        return sum(isinstance(one, dict) and not inner.isdisjoint(one) for one in schemas)

    if shape.values is None and shape.lookup("const", "enum", *CONDITIONS):
        return True
    by_pattern = [one for schemas in shape.lookup("patternProperties") for one in schemas.values()]
    speakers = [node for node in shape.nodes if node.keys() & {"properties", *OF_OTHER_NAMES}]
    unnamed = count(by_pattern) + (len(speakers) > 1) * count(shape.lookup("additionalProperties"))
    return (
        unnamed + max(map(count, shape.properties.values()), default=0) > 1
        or sum(not OF_ITEMS.isdisjoint(node) for node in shape.nodes) > 1
    )
