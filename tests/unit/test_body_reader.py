import asyncio
import json
import os
import threading
from types import SimpleNamespace

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvferry.gateway.chat.schema_check import SchemaCheck
from kvferry.gateway.executors import Executors
from kvferry.gateway.http.body_reader import MOST_DEPTH, BodyReader, decode
from kvferry.gateway.http.errors import ApiError
from kvferry.gateway.settings import GatewaySettings
from kvferry.protocol.errors import Failure
from tests.features import SLOW_SCHEMA


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.text('[]{}"\\a', max_size=4), min_size=1, max_size=6))
def test_only_brackets_outside_strings_count_as_nesting(texts):
    content = {"innermost": texts[0]}
    for level in range(MOST_DEPTH - 1):
        text = texts[level % len(texts)]
        content = [text, content, text] if level % 2 else {text: content}
    assert decode(json.dumps(content).encode()) == content
    with pytest.raises(ApiError, match="nested over"):
        decode(json.dumps({texts[0]: content}).encode())


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (r'{"a": "cut \ud83d"}', r"\ud83d at byte 11"),
        (r'{"a": "\uD83D and more text"}', r"\uD83D at byte 7"),
        (r'{"a": "\ude00 begins"}', r"\ude00 at byte 7"),
        (r'{"\ud83d": 1}', r"\ud83d at byte 2"),
        (r'{"a": "\ud83d\ude00\ude01"}', r"\ude01 at byte 19"),
        (r'{"a": "\ud83c\ud83d\ude00"}', r"\ud83c at byte 7"),
        (r'{"a": "\ud83d\u0041"}', r"\ud83d at byte 7"),
        (r'{"a": "\\ud83d\ude00"}', r"\ude00 at byte 14"),
        (r'{"a": "\\\ud83d"}', r"\ud83d at byte 9"),
    ],
)
def test_half_of_an_emoji_is_named_and_explained(body, named):
    with pytest.raises(ApiError, match="half of a character") as refusal:
        decode(bytearray(body.encode()))
    assert refusal.value.status == 400
    assert named in str(refusal.value)


@pytest.mark.parametrize("text", [r'"\ud83d\ude00"', r'"\\ud83d"', r'"\ud7ff"'])
def test_whole_characters_are_not_blamed_for_another_mistake(text):
    assert decode(f'{{"a": {text}}}'.encode()) == {"a": json.loads(text)}
    with pytest.raises(ApiError, match="isn't valid JSON"):
        decode(f'{{"a": {text},}}'.encode())


def test_a_million_unknown_fields_are_refused_before_any_is_decoded():
    body = b"{%b}" % b",".join(b'"%d":0' % n for n in range(1_000_000))
    with pytest.raises(ApiError, match="strings and keys"):
        decode(body)


def test_what_an_engine_says_of_a_request_is_for_its_client_alone():
    refusal = Failure("engine_refused", "The upstream answered 400: can't parse 'my secret'")
    assert refusal.gist == "The upstream answered 400"


def chain(length):
    links = {
        str(n): {"type": "array", "items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(length)
    }
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


def test_a_schema_that_overflows_the_compilers_stack_is_refused_and_the_next_is_tried():
    assert "too long a chain" in SchemaCheck().why_unusable(chain(12_000))
    assert SchemaCheck().why_unusable(chain(50)) == ""
    assert "ferry" in SchemaCheck().why_unusable({"type": "ferry"})


def test_a_checker_that_died_while_idle_is_no_schemas_fault():
    assert SchemaCheck().why_unusable({}) == ""
    for child in psutil.Process().children():
        if (
            child.status() != psutil.STATUS_ZOMBIE
            and "kvferry.gateway.chat.schema_check" in child.cmdline()
        ):
            child.kill()
            os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
    assert SchemaCheck().why_unusable({}) == ""


def test_the_schemas_of_a_request_share_one_time_limit():
    schema_check = SchemaCheck(limit_s=2)
    assert "over 2 s" in next(filter(None, map(schema_check.why_unusable, [SLOW_SCHEMA] * 1000)))
    assert "over 2 s" in schema_check.why_unusable({})
    assert SchemaCheck().why_unusable(SLOW_SCHEMA) == ""


def test_a_request_waits_only_for_its_own_kind_and_only_so_long():
    async def crowd():
        executors, done = Executors(wait_s=1), threading.Event()

        def prepare(work, size, has_grammar):
            body = SimpleNamespace(has_grammar=has_grammar, has_variables=False)
            return executors.prepare(lambda: body, lambda _: work(), size)

        slow = asyncio.gather(*(prepare(done.wait, 10, True) for _ in range(4)))
        try:
            for size in (5000, 500_000):
                assert await prepare(lambda: "ready", size, False) == "ready"
            with pytest.raises(ApiError) as refusal:
                await prepare(lambda: "ready", 10, True)
            assert (refusal.value.status, refusal.value.code) == (503, "intake_full")
        finally:
            done.set()
        assert await slow == [True] * 4

    asyncio.run(crowd())


def test_stored_input_counts_towards_the_limit_on_large_bodies():
    bodies = BodyReader(GatewaySettings(max_intake_bytes=300_000))
    with bodies.holding(200_000), bodies.holding(1000), pytest.raises(ApiError, match="intake"):
        bodies.holding(200_000).__enter__()
    with bodies.holding(200_000):
        pass
