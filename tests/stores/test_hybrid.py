"""A recurrent model's snapshots go through each store along with its KV."""

import random

from tests.harness.server import Server, wait_for
from tests.models import SMOL, assert_greedy, save_tiny


def test_a_recurrent_model_goes_on_from_what_another_instance_stored(store, tmp_path):
    network = save_tiny(tmp_path, "qwen3.5", max_position_embeddings=1024)
    flags = "--tokenizer", SMOL, "--device", "cpu", "--kv-blocks", 200, "--policy", "round-robin"
    stored = "--kv-store", store.start().url, "--kv-store-timeout-s", 30
    prompt = random.Random(0).choices(range(3, 200), k=500)
    with Server(*flags, *stored, model=tmp_path) as server:
        server.complete(prompt=prompt, max_tokens=1)
        wait_for(lambda: server.metrics()["store_written_blocks_total"] > 500 // 16)
        tokens = server.tokens(prompt=prompt, max_tokens=20, ignore_eos=True)
        assert server.metrics()["prefix_hit_tokens_total store"] == 480  # 16 or more before the end
    assert_greedy(tokens, prompt, network)
