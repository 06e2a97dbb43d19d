"""A whole server, with two instances on the device."""

import random

import pytest

from tests.families import Family
from tests.harness.server import Server
from tests.models import assert_greedy, save_tiny

TOKENIZER = Family("{{ messages[0].content }}", ("hermes", None), "</s>")


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3.5"])
def test_a_live_migration_copies_the_cache_and_changes_nothing(name, device, tmp_path, figures):
    network = save_tiny(tmp_path / "model", name, max_position_embeddings=4096)
    TOKENIZER.save(tmp_path / "tokenizer")
    flags = "--engine", "torch", "--device", device, "--instances", 2, "--kv-blocks", 2000
    prompt = random.Random(0).choices(range(3, 200), k=2000)
    with Server(*flags, "--tokenizer", tmp_path / "tokenizer", model=tmp_path / "model") as server:
        stream = server.stream(prompt=prompt, max_tokens=500, ignore_eos=True).until(3)
        assert server.post(f"requests/{stream.id}/migrate").status_code == 200
        summary = stream.finished().summary
    (_, moved), step_ms = summary["attempts"], summary["hops"]["engine_step"]["p50"]
    assert moved["computed_tokens"] <= 32
    assert_greedy(stream.tokens, prompt, network)
    figures.append(
        f"{name}: a migration of 2,000 tokens paused for {moved['pause_ms']:.1f} ms, "
        f"and a step takes {step_ms:.1f} ms"
    )
