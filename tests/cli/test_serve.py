"""One quick run of `kvferry serve` on a real model. The `e2e` suite has the rest."""

import signal

from tests.harness.server import Server, is_gone
from tests.models import assert_greedy


def test_a_real_models_answer_survives_a_migration_and_a_kill(stock, tokenizer):
    prompt = tokenizer.encode("The ferry left at dawn. " * 8, special_tokens=False)
    with Server("--device", "cpu", "--kv-blocks", 64) as server:
        stream = server.stream(prompt=prompt, max_tokens=120, ignore_eos=True).until(2)
        moved = server.post(f"requests/{stream.id}/migrate").raise_for_status().json()
        stream.until(len(stream.tokens) + 2)
        server.signal(moved["instance"], signal.SIGKILL)

        attempts = stream.finished().summary["attempts"]
        assert [attempt["reason"] for attempt in attempts] == ["dispatch", "manual", "crash"]
        assert (attempts[1]["computed_tokens"], attempts[1]["fetched_bytes"] > 0) == (1, True)
        pids = [instance["pid"] for instance in server.instances().values()]
        server.process.terminate()
        assert server.process.wait() == 0
        assert all(map(is_gone, pids))
    assert len(stream.tokens) == 120
    assert_greedy(stream.tokens, prompt, stock)
