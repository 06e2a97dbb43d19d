"""Embeddings from an upstream that takes text, and from one that takes token ids."""

from zlib import crc32

import pytest

from tests.harness.in_process import InProcessServer
from tests.harness.server import wait_for
from tests.harness.upstream import remote, stand_in


@pytest.fixture(scope="module")
def server():
    upstreams = [stand_in("openai"), stand_in("sglang")]
    with remote(
        upstreams, "--runner", "pooling", "--max-model-len", 2048, kind=InProcessServer
    ) as server:
        yield server


def post(server, text, **fields):
    return server.http.post("/v1/embeddings", json={"input": text, **fields})


def checksums(text, tokenizer):
    """What each of the upstreams gives as the first number."""
    forms = text, tokenizer.encode(text, special_tokens=True)
    return [crc32(str(form).encode()) % 10**6 for form in forms]


def test_an_input_may_have_as_many_tokens_as_the_upstream_takes():
    """The other server has an SGLang, which refuses an input as long as its context."""
    flags = "--runner", "pooling", "--max-model-len", 2048
    with remote([stand_in("openai")], *flags, kind=InProcessServer) as server:
        assert [post(server, [700] * length).status_code for length in (2048, 2049)] == [200, 400]


def test_each_upstream_gets_an_input_in_its_own_form(server, tokenizer):
    texts = [f"Ferry {n} to Zürich" for n in range(12)]
    items = post(server, texts).json()["data"]
    assert {len(item["embedding"]) for item in items} == {576}
    found = zip(texts, (item["embedding"][0] for item in items), strict=True)
    assert {checksums(text, tokenizer).index(first) for text, first in found} == {0, 1}


def test_a_salt_is_refused_where_an_upstream_might_reuse_a_prefix(server):
    response = post(server, "A ferry", cache_salt="a")
    assert response.status_code == 400
    assert "--upstream-shares-cache" in response.text


def test_an_upstream_with_another_size_of_embedding_isnt_added(server):
    with stand_in("openai") as other:
        other.control(vector_rest=[0])
        response = server.post("instances", upstream=other.url)
    assert "gives 2 dimensions, but this model has 576" in response.text
    assert len(server.instances()) == 2


def test_an_input_whose_upstream_dies_is_embedded_by_another(server, tokenizer):
    upstreams = list(server.upstreams.values())
    for upstream in upstreams:
        upstream.control(mute=1, served=0)
    reply = server.in_background(post, server, "A ferry")
    (victim,) = wait_for(lambda: [one for one in upstreams if one.control()["served"]])
    survivor = 1 - upstreams.index(victim)
    upstreams[survivor].control(mute=0)
    victim.__exit__()
    (item,) = reply.result().json()["data"]
    assert item["embedding"][0] == checksums("A ferry", tokenizer)[survivor]
