"""SmolLM2's KV, through each store. `kvferry bench store` times the same."""

import random

from tests.harness.server import Server, wait_for

PROMPT = random.Random(0).choices(range(1000, 5000), k=2000)
BLOCKS = 1999 // 16


def ask(server):
    reply = server.complete(prompt=PROMPT, max_tokens=8, ignore_eos=True)
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return reply["choices"][0]["token_ids"], cached


def test_a_prompt_served_once_is_reused_on_another_instance_and_after_a_restart(store):
    flags = "--device", "cpu", "--kv-blocks", 140, "--kv-store", store.start().url
    with Server(*flags, "--policy", "round-robin", "--kv-store-timeout-s", 30) as server:
        tokens, cached = ask(server)
        assert cached == 0
        wait_for(lambda: server.metrics()["store_written_blocks_total"] == 2007 // 16)
        assert ask(server) == (tokens, BLOCKS * 16)
        expected = {
            "store_blocks_total": 2 * BLOCKS,
            "store_hit_blocks_total": BLOCKS,
            "store_tokens_total": 2 * BLOCKS * 16,
            "store_hit_tokens_total": BLOCKS * 16,
            "store_block_hit_rate": 0.5,
            "store_token_hit_rate": 0.5,
            "store_operation_seconds_count query": 2,
            "store_failed_queries_total": 0,
            "store_failed_updates_total": 0,
            "store_write_queue_full_total": 0,
            "time_to_first_token_seconds_count true": 1,
            "time_to_first_token_seconds_count false": 1,
            "prompt_tokens_total": 4000,
            "prefix_hit_tokens_total": BLOCKS * 16,
            "prefix_hit_tokens_total store": BLOCKS * 16,
        }
        metrics = server.metrics()
        assert {name: dict(metrics)[name] for name in expected} == expected
        for operation in "load", "reshape", "unload", "update":
            assert metrics[f"store_operation_seconds_sum {operation}"] > 0
    with Server(*flags, "--instances", 1, "--kv-store-timeout-s", 30) as server:
        assert ask(server) == (tokens, BLOCKS * 16)
