"""A oneOf becomes an anyOf, once no instance of a branch can match another branch."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import combinations
from typing import Any

from kvferry.gateway.parsers.schema.document import Document, Shape, UndecidedError, Value
from kvferry.gateway.parsers.schema.keywords import size
from kvferry.gateway.parsers.schema.types import KINDS, Schema

_Edit = tuple[Schema, str, Any]
"""A node, a keyword, and what to add to it."""


def replace_one_ofs(document: Document) -> None:
    # No edit is made before every proof is done, as a proof must be about the client's schema.
    proven = []
    for node in document.nodes.values():
        if node.get("oneOf"):
            with suppress(UndecidedError):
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


def _separating_edits(document: Document, node: Schema) -> list[_Edit]:
    edits: list[_Edit] = []
    own: Schema = {key: node[key] for key in ("type", "properties", "required") if key in node}
    branches = [document.shapes([branch], [own]) for branch in node["oneOf"]]
    shapes = [shape for branch in branches for shape in branch]
    types = KINDS
    if any(shape.types == KINDS for shape in shapes) and all(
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
                    raise UndecidedError
                edits += _exclusions(document, one, ones, others)
                edits += _exclusions(document, other, others, ones)
    return edits


def _share_no_value(branches: list[list[Shape]], kind: str | None = None) -> bool:
    seen: set[Value] = set()
    for shapes in branches:
        if any(shape.values is None for shape in shapes):
            return False
        values = {v for shape in shapes for v in shape.values or () if kind in (None, v[0])}
        if values & seen:
            return False
        seen |= values
    return True


def _required_tags(
    document: Document, union: Schema, branches: list[list[Shape]]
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
    document: Document, branch: Any, shapes: list[Shape], others: list[Shape]
) -> Iterator[_Edit]:
    """Forbid in `branch` something that each of `others` needs and that it has no use for."""
    document.spend(sum(size(node) for shape in shapes + others for node in shape.nodes))
    used = {name for shape in shapes for name in shape.required}
    # A shape's first node is what stands beside the oneOf, and is every branch's.
    used |= {name for s in shapes for node in s.nodes[1:] for name in node.get("properties", ())}
    for other in others:
        if id(branch) not in document.nodes or not (names := other.required - used):
            raise UndecidedError
        yield branch, "properties", min(names)


def _are_disjoint(
    document: Document, ones: list[Shape], others: list[Shape], types: Iterable[str], depth: int
) -> bool:
    def differ(one: Shape, other: Shape, kind: str) -> bool:
        document.spend(1 + sum(map(size, one.nodes + other.nodes)))
        if kind not in one.types & other.types or _share_no_value([[one], [other]], kind):
            return True
        if kind != "object":
            return _ends_before(one, other, kind) or _ends_before(other, one, kind)
        return depth < 4 and any(
            _are_disjoint(
                document,
                document.shapes(one.schemas_of(name)),
                document.shapes(other.schemas_of(name)),
                KINDS,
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


def _ends_before(one: Shape, other: Shape, kind: str) -> bool:
    """Whether all of one's numbers or lengths are below the other's."""
    if kind in ("string", "array"):
        what = "Length" if kind == "string" else "Items"
        longest = min(one.lookup(f"max{what}"), default=math.inf)
        return bool(longest < max(other.lookup(f"min{what}"), default=0))
    if kind != "number":
        return False
    highest = min(one.lookup("maximum", "exclusiveMaximum"), default=math.inf)
    lowest = max(other.lookup("minimum", "exclusiveMinimum"), default=-math.inf)
    excluded = one.lookup("exclusiveMaximum") + other.lookup("exclusiveMinimum")
    return bool(highest < lowest or (highest == lowest and highest in excluded))
