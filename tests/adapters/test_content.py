import json
import os

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvferry.gateway.content import MOST_DEPTH, decode
from kvferry.gateway.errors import ApiError
from kvferry.gateway.schemas import try_schema
from kvferry.protocol.errors import Failure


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


def test_what_an_engine_says_of_a_request_is_for_its_client_alone():
    refusal = Failure("engine_refused", "The upstream answered 400: can't parse 'my secret'")
    assert refusal.gist == "The upstream answered 400"


def chain(length):
    links = {
        str(n): {"type": "array", "items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(length)
    }
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


def test_a_schema_that_overflows_the_compilers_stack_is_refused_and_the_next_is_tried():
    assert "too long a chain" in try_schema(chain(12_000))
    assert try_schema(chain(50)) == ""
    assert "ferry" in try_schema({"type": "ferry"})


def test_a_checker_that_died_while_idle_is_no_schemas_fault():
    assert try_schema({}) == ""
    for child in psutil.Process().children():
        if child.status() != psutil.STATUS_ZOMBIE and "kvferry.gateway.schemas" in child.cmdline():
            child.kill()
            os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
    assert try_schema({}) == ""
