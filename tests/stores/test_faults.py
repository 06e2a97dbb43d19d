"""A store is only a cache. The sim engine's text changes if any block is wrong."""

import random
import signal
from contextlib import closing, suppress

import pytest

from kvferry.kv.store.backend import RefusedError
from kvferry.kv.store.values import name_of
from kvferry.protocol.block_hashes import HashChain, fingerprint, root_hash
from tests.harness.server import Server, wait_for
from tests.models import SMOL

BLOCKS, BLOCK_SIZE = 20, 1024
TOKENS = BLOCKS * BLOCK_SIZE
RANDOM = random.Random(0)


@pytest.fixture(scope="module")
def server(store, tmp_path_factory):
    """Its two instances take turns."""
    (profile := tmp_path_factory.mktemp("profile") / "slow.yaml").write_text(
        f"base_ms: 10\nprefill_token_ms: 0.02\nblock_size: {BLOCK_SIZE}\nkv_blocks: 2000\n"
    )
    flags = "--engine", "sim", "--profile", profile, "--policy", "round-robin"
    with Server(*flags, "--kv-store", store.url, "--kv-store-timeout-s", 3) as server:
        yield server


def new_prompt():
    return RANDOM.choices(range(1000, 5000), k=TOKENS + 1)


def ask(server, prompt, **body):
    reply = server.complete(prompt=prompt, max_tokens=3, ignore_eos=True, **body)
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return reply["choices"][0]["token_ids"], cached


def assert_goes_without(server):
    tokens, _ = ask(server, prompt := new_prompt())
    assert ask(server, prompt) == (tokens, 0)


def stored(server):
    """A prompt that one instance has served, and its answer."""
    written = server.metrics()["store_written_blocks_total"]
    tokens, _ = ask(server, prompt := new_prompt())
    wait_for(lambda: server.metrics()["store_written_blocks_total"] >= written + BLOCKS)
    return prompt, tokens


def comes_back(server, revive):
    seen = server.log.count("Using the KV store")
    revive()
    wait_for(lambda: server.log.count("Using the KV store") >= seen + 2)
    prompt, tokens = stored(server)
    assert ask(server, prompt) == (tokens, TOKENS)


def test_one_that_is_absent_at_the_start_is_used_once_it_comes(server, store):
    assert "Going on without the KV store" in server.log
    assert_goes_without(server)
    assert server.metrics()["store_failed_queries_total"] == 2
    wait_for(lambda: server.metrics()["store_failed_updates_total"])
    comes_back(server, store.start)
    assert "sesame" not in server.log


def test_another_salt_shares_nothing(server):
    prompt, tokens = stored(server)
    assert ask(server, prompt, cache_salt="another") == (tokens, 0)


def test_one_that_is_killed(server, store):
    prompt, tokens = stored(server)
    store.kill()
    assert ask(server, prompt) == (tokens, 0)
    assert_goes_without(server)
    comes_back(server, store.start)


def test_one_that_is_frozen(server, store):
    (prompt, tokens), instances = stored(server), server.instances().keys()
    store.process.send_signal(signal.SIGSTOP)
    assert ask(server, prompt) == (tokens, 0)
    assert_goes_without(server)
    comes_back(server, lambda: store.process.send_signal(signal.SIGCONT))
    assert server.instances().keys() == instances


@pytest.mark.parametrize("fault", ["a flipped bit", "cut short", "another block's"])
def test_a_corrupt_value_ends_the_hit_and_is_replaced(server, store, tokenizer, fault):
    prompt, tokens = stored(server)
    root = root_hash(fingerprint("sim", SMOL, tokenizer.vocabulary.size, BLOCK_SIZE), None, None)
    names = [name_of(HashChain(root, prompt, BLOCK_SIZE).full(n), 4 * BLOCK_SIZE) for n in (7, 8)]
    failures = server.metrics()["store_failed_queries_total"]
    with closing(store.connect()) as client:
        right, neighbour = client.get(names)
        wrong = {"a flipped bit": right[:-1] + bytes([right[-1] ^ 1]), "cut short": right[:99]}
        client.delete(names[:1])
        client.put({names[0]: wrong.get(fault, neighbour)})
        assert ask(server, prompt) == (tokens, 7 * BLOCK_SIZE)
        wait_for(lambda: client.get(names[:1]) == [right])
    assert server.metrics()["store_failed_queries_total"] == failures + 1


def test_a_killed_request_resumes_with_most_of_its_context(server):
    written = server.metrics()["store_written_blocks_total"]
    stream = server.stream(prompt=new_prompt(), max_tokens=600, ignore_eos=True).until(1)
    wait_for(lambda: server.metrics()["store_written_blocks_total"] >= written + BLOCKS)
    server.signal(stream.summary["instance"], signal.SIGKILL)
    _, resumed = stream.finished().summary["attempts"]
    assert (resumed["reason"], resumed["backend"]) == ("crash", "store")
    assert resumed["reused_tokens"] == TOKENS
    assert stream.tokens == server.tokens(**stream.body | {"stream": False}, cache_salt="calm")
    server.wait_until_idle()


def test_one_that_is_full(server, store):
    seen, failures = server.log.count("Using the KV store"), server.metrics()
    losses = server.log.count("Going on without")
    store.kill()
    wait_for(lambda: server.log.count("Going on without") >= losses + 2)
    store.start(megabytes=2)
    wait_for(lambda: server.log.count("Using the KV store") >= seen + 2)
    with closing(store.connect()) as client, suppress(RefusedError):
        for number in range(500):
            client.put({f"another's:{number}:8000": bytes(8000)})

    def overflows():
        tokens, _ = ask(server, prompt := new_prompt())
        assert ask(server, prompt)[0] == tokens
        name = "store_failed_updates_total"
        return server.metrics()[name] > failures[name]

    wait_for(overflows)
    assert server.log.count("Using the KV store") == seen + 2, "it never counted as down"
