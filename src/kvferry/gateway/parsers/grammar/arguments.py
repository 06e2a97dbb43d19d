"""From a tool's schema to the grammar of its arguments, in any format.

llguidance compiles a schema only to JSON. So objects, arrays and raw strings are written out here,
and each value that is still JSON is left to it.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from kvferry.gateway.parsers.formats import CallFormat, LiteralArguments, TaggedArguments
from kvferry.gateway.parsers.grammar.lark import ANY_TEXT, Lark, UnenforceableError, one_of, quoted
from kvferry.gateway.parsers.schema import Schema
from kvferry.gateway.parsers.schema.types import KINDS, json_type, resolve

_NOTES = {"$defs", "definitions", "default", "description", "examples", "title", "discriminator"}
_COMBINERS = ("allOf", "oneOf")
_UNMERGED = "\0unmerged"
"""Keywords that must also hold, where two schemas for one value give them different values."""
_IN_PYTHON = {"boolean": ('"True"', '"False"'), "null": ('"None"',)}
"""Some of Qwen's templates write these, and so their models do."""
_MOST_VISITS = 50_000
_KEY = r"/[A-Za-z0-9_$][A-Za-z0-9_$.-]*/"
_IN_A_TERMINAL = {"/": r"\/", "\n": r"\n", r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}
_DAYS = "(0[1-9]|1[0-2])-(0[1-9]|[12][0-9])", "(0[13-9]|1[0-2])-30", "(0[13578]|1[02])-31"
_DATE = f"[0-9]{{4}}-({'|'.join(_DAYS)})"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
}


@dataclass(frozen=True)
class _OtherKey:
    """Any key that the schema allows but doesn't list."""

    terminal: str


_Member = Callable[[str | _OtherKey, Any], str]
"""The grammar for a key, and a value of that schema."""


def arguments_rule(lark: Lark, format: CallFormat, schema: Schema) -> str:
    """llguidance must have accepted `schema`, so it has only the keywords that that knows."""
    try:
        match format.arguments:
            case None:
                return lark.json(schema)
            case TaggedArguments() as tagged:
                return _Tagged(lark, schema, tagged, format.closer).arguments()
            case LiteralArguments() as literal:
                return _Literal(lark, schema, literal).arguments()
    except RecursionError:
        raise UnenforceableError("its references lead too deep") from None


class _ArgumentsWriter:
    def __init__(self, lark: Lark, root: Schema) -> None:
        self._lark = lark
        self._root = root
        self._visits = 0

    def _cases(self, schema: Any) -> Iterator[tuple[str, Schema]]:
        """Split `schema` into schemas of one type each, with no reference or union at the top."""
        self._visits += 1
        if self._visits > _MOST_VISITS:
            raise UnenforceableError("it has too many alternatives")
        if schema is False:
            return
        schema = {} if schema is True else schema
        if "$ref" in schema:
            if (target := resolve(self._root, schema["$ref"])) is None:
                raise UnenforceableError("its $ref leads nowhere")
            yield from self._cases(_merged(_without(schema, "$ref"), target))
        elif "anyOf" in schema:
            for branch in schema["anyOf"]:
                yield from self._cases(_merged(_without(schema, "anyOf"), branch))
        elif schema.get("allOf"):
            first, *others = schema["allOf"]
            yield from self._cases(_merged(schema | {"allOf": others}, first))
        else:
            for type in _types(schema):
                if case := _of_type(schema, type):
                    yield type, case

    def _members(self, schema: Schema, member: _Member, comma: str, *, sort: bool = False) -> str:
        """The listed properties in their order, and then any others that are allowed."""
        _refuse(schema, *_COMBINERS, "maxProperties", "enum")
        lark, required = self._lark, set(schema.get("required", ()))
        if schema.get("minProperties", 0) > max(1, len(required)):
            _refuse(schema, "minProperties")
        others, other_keys = schema.get("additionalProperties", True), [_KEY]
        if patterns := schema.get("patternProperties"):
            if required or schema.get("properties") or len(patterns) > 1:
                _refuse(schema, "patternProperties")
            ((pattern, others),) = patterns.items()
            other_keys.append(_searching(pattern))
        listed = schema.get("properties", {}) | {
            key: others for key in sorted(required) if key not in schema.get("properties", {})
        }
        keys = sorted(listed, key=str.lower) if sort else list(listed)
        # From the end: what may follow once a member is written, and what may come first.
        following, first = "", ""
        if others is not False:
            other_keys += [f"~{quoted(key)}" for key in keys if key]
            other = lark.rule(member(_OtherKey(f"({' & '.join(other_keys)})"), others))
            following = lark.rule(f"({comma} {other})*")
            first = f"{other} {following}"
        for key in reversed(keys):
            if not any(self._cases(listed[key])):
                continue
            own = lark.rule(member(key, listed[key]))
            rest = first if key not in required else ""
            first = lark.rule(" | ".join(filter(None, (f"{own} {following}", rest))))
            following = lark.rule(f"({comma} {own}){'' if key in required else '?'} {following}")
        may_be_empty = first and not (required or schema.get("minProperties"))
        return f"({first})?" if may_be_empty else first

    def _raw_string(self, schema: Schema, closer: str, *barred: str) -> str:
        """The rule for a string and the markup that ends it."""
        parts = [schema, *schema.get("allOf", ())]
        _refuse(schema, "oneOf" if all("pattern" in part for part in parts[1:]) else "allOf")
        lark = self._lark
        if "enum" in schema:
            return one_of(lark.around("", value, closer) for value in schema["enum"])
        conditions = [_searching(part["pattern"]) for part in parts if part.get("pattern")]
        if known := _FORMATS.get(schema.get("format", "")):
            conditions.append(f"/{known}/")
        if schema.keys() & {"minLength", "maxLength"}:
            least, most = int(schema.get("minLength", 0)), schema.get("maxLength")
            conditions.append(f"/(?s:.){{{least},{'' if most is None else int(most)}}}/")
        return lark.text_then(lark.text_without((closer.strip(), *barred), *conditions), closer)

    def _json(self, schema: Schema) -> str:
        """A JSON rule for `schema`, with copies of the parts of the root that it refers to."""
        references: list[str] = []

        def renamed(part: Any) -> Any:
            if isinstance(part, list):
                return [renamed(item) for item in part]
            if not isinstance(part, dict):
                return part
            copy = {key: renamed(value) for key, value in part.items()}
            reference: Any = part.get("$ref")
            if resolve(self._root, reference) is not None:
                if reference not in references:
                    references.append(reference)
                copy["$ref"] = f"#/$defs/{references.index(reference)}"
            return copy

        own = renamed(_without(schema, "$defs"))
        definitions = {
            str(number): renamed(_without(resolve(self._root, reference), "$defs"))
            for number, reference in enumerate(references)  # It grows meanwhile.
        }
        return self._lark.json(own | {"$defs": definitions} if definitions else own)


class _Tagged(_ArgumentsWriter):
    def __init__(self, lark: Lark, root: Schema, format: TaggedArguments, closer: str) -> None:
        super().__init__(lark, root)
        self._format = format
        self._barred = (closer, *format.early_openers)

    def arguments(self) -> str:
        cases = self._cases(self._root)
        return _either([self._members(case, self._member, "") for _, case in cases])

    def _member(self, key: str | _OtherKey, schema: Any) -> str:
        lark, choices = self._lark, []
        for type, case in self._cases(schema):
            before, after = self._format.around_value("<KEY>", type)
            opener, _, middle = before.partition("<KEY>")
            if isinstance(key, _OtherKey):
                start = f"{lark.literal(opener)} {lark.text_then(key.terminal, middle)}"
            else:
                start = lark.around(opener, key, middle)
            if type == "string":
                value = self._raw_string(case, after, *self._barred)
            else:
                in_python = () if "enum" in case else _IN_PYTHON.get(type, ())
                value = f"{one_of([self._json(case), *in_python])} {lark.literal(after)}"
            choices.append(f"{start} {value}")
        return _either(choices)


class _Literal(_ArgumentsWriter):
    def __init__(self, lark: Lark, root: Schema, format: LiteralArguments) -> None:
        super().__init__(lark, root)
        self._format = format
        self._rules: dict[str, str] = {}

    def arguments(self) -> str:
        return _either([self._object(case) for _, case in self._cases(self._root)])

    def _object(self, schema: Schema) -> str:
        format = self._format
        sort = format.raw_quote is not None
        members = self._members(schema, self._member, quoted(format.comma), sort=sort)
        return f"{quoted(format.brackets[0])} {members} {quoted(format.brackets[1])}"

    def _member(self, key: str | _OtherKey, schema: Any) -> str:
        lark, assign = self._lark, self._format.assign
        if isinstance(key, _OtherKey):
            return f"{lark.text_then(key.terminal, assign)} {self._value(schema)}"
        written = key if re.fullmatch(r"[\w$@.-]+( [\w$@.-]+)*", key) else quoted(key)
        return f"{quoted(written + assign)} {self._value(schema)}"

    def _value(self, schema: Any) -> str:
        """Equal schemas share a rule, which also ends the recursion of one that holds itself."""
        if (key := repr(schema)) not in self._rules:
            self._rules[key] = name = self._lark.new_name()
            self._lark.define(name, _either([self._case(*case) for case in self._cases(schema)]))
        return self._rules[key]

    def _case(self, type: str, schema: Schema) -> str:
        lark, quote = self._lark, self._format.raw_quote
        if not quote or type not in ("string", "object", "array"):
            return self._json(schema)
        if type == "string":
            return f"{lark.literal(quote)} {self._raw_string(schema, quote)}"
        if "enum" in schema:
            return one_of(lark.literal(self._format.write_value(v)) for v in schema["enum"])
        return self._object(schema) if type == "object" else self._array(schema)

    def _array(self, schema: Schema) -> str:
        _refuse(schema, *_COMBINERS)
        comma, items = quoted(self._format.comma), schema.get("items", True)
        leading = schema.get("prefixItems", [])
        if isinstance(items, list):  # as before draft 2020
            leading, items = items, schema.get("additionalItems", True)
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        leading = leading[: None if most is None else int(most)] or [items]
        rest = ""
        if items is not False and (most is None or most > len(leading)):
            fewest, limit = max(0, least - len(leading)), int(most) - len(leading) if most else ""
            rest = f"({comma} {self._value(items)}){{{fewest},{limit}}}"
        for index, item in reversed(list(enumerate(leading))):
            if item is False or most == 0:
                rest = ""
                continue
            own = f"({comma if index else ''} {self._value(item)} {rest})"
            rest = self._lark.rule(own if index < least else f"{own}?")
        return f'"[" {rest} "]"'


def _merged(outer: Schema, inner: Any) -> Any:
    """One schema for two that must both hold."""
    outer = _without(outer, *_NOTES)
    if not isinstance(inner, dict):
        return inner and outer
    merged, unmerged = outer | inner, []
    for key in sorted(outer.keys() & inner.keys() - {"properties"}):
        if key in ("required", "allOf", _UNMERGED):
            merged[key] = [*outer[key], *inner[key]]
        elif key == "additionalProperties":
            merged[key] = _both(outer[key], inner[key])
        elif key == "type":
            merged[key] = _shared_types(_types(outer), _types(inner))
        elif outer[key] != inner[key]:
            unmerged.append({key: outer[key]})
    if names := outer.get("properties", {}) | inner.get("properties", {}):
        merged["properties"] = {n: _both(_property(outer, n), _property(inner, n)) for n in names}
    return merged | {_UNMERGED: [*merged.get(_UNMERGED, ()), *unmerged]}


def _both(one: Any, other: Any) -> Any:
    if one is False or other is False:
        return False
    return other if one in (True, other) else one if other is True else {"allOf": [one, other]}


def _property(schema: Schema, name: str) -> Any:
    return schema.get("properties", {}).get(name, schema.get("additionalProperties", True))


def _shared_types(ones: list[str], others: list[str]) -> list[str]:
    shared = [type for type in ones if type in others]
    has_integers = all({"integer", "number"}.intersection(types) for types in (ones, others))
    return (
        [*shared, "integer"] if has_integers and not {"integer", "number"} & {*shared} else shared
    )


def _types(schema: Schema) -> list[str]:
    given = schema.get("type", sorted(KINDS))
    return [given] if isinstance(given, str) else list(given)


def _of_type(schema: Schema, type: str) -> Schema | None:
    """Narrow `schema` to one type. Returns None if it lists values, and none has that type."""
    case = _without(schema, "const", "allOf", _UNMERGED, *_NOTES) | {"type": type}
    if unmerged := schema.get(_UNMERGED):
        case["allOf"] = unmerged
    if (values := [schema["const"]] if "const" in schema else schema.get("enum")) is not None:
        kinds = {"integer", "number"} if type == "number" else {type}
        case["enum"] = [value for value in values if json_type(value) in kinds]
    return case if case.get("enum", True) else None


def _searching(pattern: str) -> str:
    """A schema's pattern may match anywhere, and a terminal's must match all."""
    written = re.sub(r"\\.|/|\n", lambda found: _IN_A_TERMINAL.get(found[0], found[0]), pattern)
    before = "" if "^" in pattern.replace("[^", "") else ANY_TEXT
    return f"({before} /{written}/ {'' if '$' in pattern else ANY_TEXT})"


def _either(choices: list[str]) -> str:
    if not choices:
        raise UnenforceableError("a part of it allows no value")
    return one_of(choices)


def _refuse(schema: Schema, *keywords: str) -> None:
    if found := [keyword for keyword in keywords if keyword in schema]:
        raise UnenforceableError(f"this model's format can't take {found[0]}")


def _without(schema: Any, *keys: str) -> Any:
    if not isinstance(schema, dict):
        return schema
    return {key: value for key, value in schema.items() if key not in keys}
