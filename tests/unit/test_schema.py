import copy
import datetime
import enum
import json
import random
import time
import uuid
from typing import Annotated, Literal

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer
from pydantic import BaseModel, Field, TypeAdapter

from kvferry.gateway.parsers.schema import closed, simplified

BYTES = LLTokenizer("byte")
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


def grammar(schema):
    spacing = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    return f"start: %json {json.dumps(simplified(schema) | {'x-guidance': spacing})}"


def refusal(schema):
    return LLMatcher.validate_grammar(grammar(schema)).partition("\n")[0]


def allows(schema, instance):
    assert not refusal(schema)
    matcher = LLMatcher(BYTES, grammar(schema), log_level=0)
    text = json.dumps(instance, ensure_ascii=False)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def samples(schema, count=25):
    """Random texts that the grammar allows, leaning towards short ones."""
    start, texts = LLMatcher(BYTES, grammar(schema), log_level=0), []
    for seed in range(count):
        matcher, chance, text = start.deep_copy(), random.Random(seed), bytearray()
        while len(text) < 400 and not matcher.is_accepting():
            allowed = [byte for byte, ok in enumerate(matcher.compute_logit_bias()[:255]) if ok]
            closers = [byte for byte in allowed if byte in b'"]},']
            plain = [byte for byte in allowed if byte < 128]
            byte = chance.choice(closers if closers and chance.random() < 0.3 else plain or allowed)
            assert matcher.consume_token(byte)
            text.append(byte)
        if matcher.is_accepting():
            texts.append(text.decode())
    assert texts
    return texts


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def keyed(names, **more):
    return {"type": "object", "propertyNames": names, "additionalProperties": INTEGER, **more}


def matching(pattern, **more):
    return {"type": "string", "pattern": pattern, **more}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]"
    r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)
ZOD_DURATION = (
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?"
    r"(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
)
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*"
PRICE = DECIMAL + r"(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"
LARGEST_FLOAT = 1.7976931348623157e308

# A schema, instances that must be allowed, and instances that must not.
ORDINARY = {
    "any names": (keyed(STRING), [{}, {"x": 1}], [{"x": "y"}]),
    "listed names": (keyed({"enum": ["a", "b"]}, required=["b"]), [{"a": 1, "b": 2}], [{"a": 1}]),
    "a union of names": (
        keyed({"anyOf": [{"const": "a"}, {"const": "b"}]}),
        [{"b": 1}],
        [{"c": 1}],
    ),
    "names by pattern": (keyed(matching("^a+$")), [{"a": 1, "aa": 2}], [{"b": 1}]),
    "names by length": (keyed({"minLength": 2, "maxLength": 3}), [{"ab": 1}], [{"a": 1}]),
    "names by both": (keyed(matching("^[a-c]+$", maxLength=2)), [{"ab": 1}], [{"abc": 1}]),
    "emails as names": (keyed(matching(ZOD_EMAIL)), [{"a@b.cd": 1}], [{"a": 1}]),
    "no names": (keyed(False), [{}], [{"a": 1}]),
    "optional": ({"anyOf": [{"not": {}}, STRING]}, ["a"], [1]),
    "never": (record(a={"not": {}}), [{}], [{"a": 1}]),
    "absent": ({"type": "object", "not": {"required": ["a"]}}, [{"b": 1}], [{"a": 1}]),
    "repeats": ({"type": "array", "items": INTEGER, "uniqueItems": False}, [[1, 1]], []),
    "a small set": (
        {"type": "array", "items": {"enum": ["a", "b", "c"]}, "uniqueItems": True, "minItems": 1},
        [["c", "a"]],
        [[], ["a", "a"]],
    ),
    "float64": (
        {"type": "number", "minimum": -LARGEST_FLOAT, "maximum": LARGEST_FLOAT},
        [-1.5, 10**17],
        [],
    ),
    "int64": (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, [-5, 2**62], [2**63]),
    "tiny bound": ({"type": "number", "minimum": 1e-300, "maximum": 1}, [0.001], [0]),
    "long string": (STRING | {"maxLength": 2**53}, ["a"], []),
    "unknown format": (STRING | {"format": "binary"}, ["a"], []),
    "known format": (STRING | {"format": "date"}, ["2024-02-03"], ["a"]),
    "local time": (matching(r"^\d\d:\d\d$", format="time"), ["12:30"], []),
    "email": (matching(ZOD_EMAIL, format="email"), ["a.b@c.de"], [".a@c.de", "a..b@c.de"]),
    "zod 3's email": (matching(ZOD_EMAIL.replace("A-Za-z", "a-zA-Z")), ["a.b@c.de"], ["a..b@c.de"]),
    "duration": (matching(ZOD_DURATION), ["P2W", "P1DT2H", "PT1.5S"], ["P", "PT", "P1DT"]),
    "decimal": (matching(DECIMAL + r"\d*\.?\d*$"), ["-1.50", ".5", "0"], ["", "-.", "1x"]),
    "price": (matching(PRICE), ["123.45", "7", "0"], ["1234", "1.234", "1x", "."]),
    "password": (matching(r"^(?=.*\d)(?=.*[a-z]).{4,8}$"), ["abc1"], ["abcd", "a1"]),
    "literal brackets": (matching(r"^{[a[]\<$"), ["{[<"], ["{b<"]),
    "tuple": (
        DRAFT_7 | {"type": "array", "items": [STRING], "additionalItems": INTEGER},
        [["a", 1]],
        [["a", "b"]],
    ),
    "pointers into what is rewritten": (
        record(a={"oneOf": [STRING, INTEGER]}, b={"$ref": "#/properties/a/oneOf/1"}),
        [{"a": "x", "b": 1}],
        [{"b": "x"}],
    ),
    "odd definitions": (
        DRAFT_7 | {"$ref": "#/definitions/a~1b%20[é]", "definitions": {"a/b [é]": keyed(STRING)}},
        [{"a": 1}],
        [1],
    ),
    "anchors": ({"$ref": "#n", "$defs": {"a": INTEGER | {"$anchor": "n"}}}, [1], ["a"]),
    "annotated recursion": (
        ref("a") | {"$defs": {"a": record(next=ref("a") | {"deprecated": True})}},
        [{"next": {"next": {}}}],
        [{"next": 1}],
    ),
    "recursion to a union at the root": (
        {"anyOf": [ref("a"), INTEGER], "$defs": {"a": record(next={"$ref": "#"})}},
        [{"next": {"next": 1}}],
        [{"next": "x"}],
    ),
    "intersection": (
        {"allOf": [record("a", a=STRING), record(b=INTEGER)], "unevaluatedProperties": False},
        [{"a": "x", "b": 1}],
        [{"a": "x", "c": 1}],
    ),
    "some property": (record(a=STRING, b=STRING) | {"minProperties": 1}, [{"b": "x"}], [{}]),
    "one of two types": (
        {"oneOf": [ref("a"), ref("b")], "$defs": {"a": STRING, "b": record()}},
        ["x", {}],
        [1],
    ),
    "one of two ranges": (
        {"type": "integer", "oneOf": [{"exclusiveMaximum": 0}, {"minimum": 0}]},
        [-1, 0],
        [],
    ),
    "one of two names": (
        record(a=STRING, b=STRING) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": "x"}, {"b": "x"}],
        [{}, {"a": "x", "b": "x"}],
    ),
    "tags without types": (
        {"oneOf": [{"properties": {"t": {"const": tag}}} for tag in (1, True)]},
        [{"t": 1}, {"t": True}],
        [{}, 1],
    ),
    "names like keywords": (
        record(["format"], format={"const": {"format": "x"}}, oneOf=STRING, nullable=INTEGER),
        [{"format": {"format": "x"}, "oneOf": "a", "nullable": 1}],
        [{"format": {}}, None],
    ),
}


@pytest.mark.parametrize(("schema", "good", "bad"), ORDINARY.values(), ids=ORDINARY)
def test_an_ordinary_schema_is_enforced(schema, good, bad):
    before = copy.deepcopy(schema)
    for version in (schema, closed(schema)):
        assert [one for one in good if not allows(version, one)] == []
        assert [one for one in bad if allows(version, one)] == []
        for text in samples(version):
            jsonschema.validators.validator_for(schema)(schema).validate(json.loads(text))
    assert schema == before


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Cat(BaseModel):
    sound: Literal["meow"] = "meow"
    kind: Literal["cat"] = "cat"
    friend: "Pet | None" = None


class Dog(BaseModel):
    sound: Literal["woof"] = "woof"
    kind: Literal["dog", "puppy"] = "dog"
    age: int = 0


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
Cat.model_rebuild()


@pytest.mark.parametrize(
    ("annotation", "typical"),
    [
        (Pet, {"kind": "cat", "friend": {"kind": "puppy", "age": 1}}),
        (dict[Colour, Pet], {"green": {"kind": "dog"}}),
        (dict[Level, bool], {"2": True}),
        (dict[uuid.UUID, bool], {str(uuid.UUID(int=7)): True}),
        (dict[datetime.date, bool], {"2024-02-29": True}),
        (dict[datetime.datetime, bool], {"2024-12-31T23:59:00Z": True}),
        (set[Colour], ["green", "red"]),
        (tuple[int, Colour], [1, "red"]),
    ],
)
def test_pydantic_reads_whatever_its_schema_allows(annotation, typical):
    adapter = TypeAdapter(annotation)
    schema = adapter.json_schema()
    schema = closed({"type": "object"} | schema)  # as for a tool's arguments
    assert allows(schema, typical)
    for text in samples(schema):
        adapter.validate_json(text)


def test_openapi_has_its_own_words_for_null_and_exclusive_bounds():
    schema = record(a=INTEGER | {"minimum": 0, "exclusiveMinimum": True, "nullable": True})
    assert [allows(schema, {"a": a}) for a in (None, 1, 0)] == [True, True, False]
    assert not allows(closed(schema | {"nullable": True}), None)


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"type": "array", "items": STRING, "uniqueItems": True}, "uniqueItems"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf"),
        ({"oneOf": [record(a=STRING), record("b", a=STRING, b=STRING)]}, "oneOf"),
        ({"oneOf": [record(t={"enum": [1, 2]}), record(t={"enum": [2, 3]})]}, "oneOf"),
        ({"not": STRING}, "not"),
        (keyed({"not": {"const": "a"}}), "propertyNames"),
        (matching("a(?!b)"), "regex"),
        (matching("^(?=a)b|c"), "regex"),
        (record() | {"required": 1}, "required"),
        ({"properties": 1}, "properties"),
        (ref("missing"), "missing"),
    ],
)
def test_what_cant_be_enforced_is_refused_by_name(schema, named):
    assert named in refusal(schema)
    assert named in refusal(closed(schema))


A, B = record(a=INTEGER), record(b=INTEGER)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"properties": {}}, {}, {"x": 1}),
        (A | {"examples": [{}], "x-order": 1}, {"a": 1}, {"x": 1}),
        (record(p={"items": {"anyOf": [A, B]}}), {"p": [{"b": 1}]}, {"p": [{"a": 1, "b": 1}]}),
        ({"additionalProperties": ref("a"), "$defs": {"a": A}}, {"x": {}}, {"x": {"x": 1}}),
        (record(next={"$ref": "#"}), {"next": {"next": {}}}, {"next": {"x": 1}}),
        ({"allOf": [A, B]}, {"a": 1, "b": 1}, {"x": 1}),
        ({"properties": {}, "anyOf": [B]}, {"b": 1}, {"x": 1}),
        (
            record(alone=ref("a"), extended=B | ref("a")) | {"$defs": {"a": A}},
            {"alone": {"a": 1}, "extended": {"b": 1, "a": 1}},
            {"alone": {"b": 1}},
        ),
        ({"allOf": [record(p=A), record(p=B)]}, {"p": {"a": 1, "b": 1}}, {"x": 1}),
        ({"allOf": [record(p=A), B]}, {"p": {"a": 1}}, {"p": {"b": 1}}),
    ],
)
def test_a_closed_object_has_only_what_its_schema_lists(schema, good, bad):
    assert allows(schema, bad)
    assert allows(closed(schema), good)
    assert not allows(closed(schema), bad)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        {"properties": {}, "additionalProperties": True},
        {"properties": {}, "patternProperties": {"^b": INTEGER}},
        {"properties": {}, "required": ["b"]},
        {"properties": {}, "minProperties": 1},
        {"properties": {}, "const": {"b": 1}},
        {"allOf": [A, {"required": ["b"]}]},
        {"allOf": [A, {"additionalProperties": INTEGER}]},
        {"required": ["b"], "$defs": {"a": A}} | ref("a"),
    ],
)
def test_an_object_stays_open_if_its_schema_asks_for_more(schema):
    assert allows(closed(schema), {"b": 1})


KEYWORDS = (
    "$ref $defs $id $anchor a allOf anyOf oneOf not type properties patternProperties required "
    "additionalProperties propertyNames unevaluatedProperties items uniqueItems enum const "
    "pattern format minimum exclusiveMinimum maxLength minProperties nullable discriminator"
)
SCALARS = [None, True, False, 1, 1e308, "a", "#", "#/$defs/a", "#/oneOf/0", "string", "^(?=", ")"]


def objects(values):
    return st.dictionaries(st.sampled_from(KEYWORDS.split()), values, max_size=4)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(
    objects(st.recursive(st.sampled_from(SCALARS), lambda s: st.lists(s, max_size=3) | objects(s)))
)
def test_a_malformed_schema_raises_nothing_and_is_not_changed(schema):
    before = copy.deepcopy(schema)
    json.dumps([simplified(schema), simplified(closed(schema))])
    assert schema == before


def doubling(keyword):
    links = {str(n): {keyword: [ref(n + 1), ref(n + 1)], "properties": {}} for n in range(3000)}
    return ref(0) | {"$defs": links | {"3000": A}}


def repeating(user, shared):
    return record(**{f"p{n}": dict(user) for n in range(5000)}) | {"$defs": {"a": shared}}


def nested(depth):
    return {"items": nested(depth - 1)} if depth else A


@pytest.mark.parametrize(
    "make",
    [
        lambda: doubling("allOf"),
        lambda: doubling("oneOf"),
        lambda: repeating({"propertyNames": ref("a")}, {"const": "x" * 300_000}),
        lambda: repeating(B | ref("a"), record(**{f"q{n}": {} for n in range(20_000)})),
        lambda: {"oneOf": [{"required": [f"p{n}"]} for n in range(10_000)]},
        lambda: matching("{" + "1" * 100_000 + "\\p{" + "a" * 100_000 + "[(" * 100_000),
        lambda: {"oneOf": [ref("a"), STRING], "$defs": {"a": ref("a")}},
        lambda: nested(126),
    ],
)
def test_references_multiply_neither_the_work_nor_the_result(make):
    schema, began = make(), time.process_time()
    result = simplified(closed(schema))
    assert time.process_time() - began < 10
    assert len(json.dumps(result)) < 30 * len(json.dumps(schema))


def test_a_large_tagged_union_is_enforced():
    kinds = {f"k{n}": record(t={"const": n, "default": n}) for n in range(500)}
    schema = closed({"oneOf": [ref(name) for name in kinds], "$defs": kinds})
    assert allows(schema, {"t": 499})
    assert not allows(schema, {})
