import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvferry.gateway.content import MOST_DEPTH, decode
from kvferry.gateway.errors import ApiError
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
