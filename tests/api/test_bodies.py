"""A body is decoded one field at a time, and must mean what it would if decoded whole."""

import pytest

from tests.harness.in_process import InProcessServer


@pytest.fixture(scope="module")
def server():
    with InProcessServer("--engine", "sim", "--instances", 1, "--max-model-len", 8192) as server:
        yield server


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        (rb'{"prompt": [ [1, 2] , [3] ], "max_tokens": 1, "top_p": null}', 200, '"index":1'),
        (rb'{"prompt": [[1], "a]"], "max_tokens": 1}', 200, '"index":1'),
        (rb'{"prompt": [[1], [1.5]]}', 400, "prompt[1][0]"),
        (rb'{"prompt": [[1], [-1]]}', 400, "token id -1"),
        (rb'{"prompt": [[[1]]]}', 400, "prompt[0][0]"),
        (rb'{"prompt": "cut \ud83d"}', 400, "half of a character"),
        (b'{"prompt": "\xff"}', 400, "isn't valid JSON"),
        (b"[1]", 400, "must be a JSON object"),
        (b'{"prompt": "a", "stop_token_ids": [%b1]}' % (b"1," * 600_000), 400, "stop_token_ids is"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_body_that_is_decoded_field_by_field_means_the_same(server, body, status, named):
    response = server.http.post("/v1/completions", content=body)
    assert (response.status_code, named in response.text) == (status, True), response.text
