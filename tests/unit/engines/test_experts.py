"""Ranks as threads, against the same model whole."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch

from kvferry.engines.plan import engine_kind
from kvferry.engines.step_engine import Chunk
from kvferry.engines.torch.experts import SharedExperts
from kvferry.protocol.errors import UsageError
from kvferry.protocol.types import SamplingParams
from tests.models import save_tiny


@dataclass
class ThreadRank:
    index: int
    size: int
    notes: dict
    host: str = "127.0.0.1"

    def share(self, key, value):
        self.notes.setdefault(key, Future()).set_result(value)

    def read(self, key):
        return self.notes.setdefault(key, Future()).result(60)


@pytest.mark.parametrize("family", ["granitemoe", "mixtral", "qwen3_moe"])
def test_three_ranks_with_a_share_each_compute_the_logits_of_the_whole(tmp_path, plan_for, family):
    whole = save_tiny(tmp_path, family)
    plan, notes = plan_for(tmp_path, enable_expert_parallel=True), {}
    kind, threads = engine_kind(plan.settings), ThreadPoolExecutor(3)
    kind.load(plan, plan.assignments[0])  # Transformers' own loading isn't safe on threads.
    ranks = [ThreadRank(index, 3, notes) for index in range(3)]
    *busy, idle = threads.map(lambda rank: kind.load(plan, plan.assignments[0], rank), ranks)

    def experts(engine):
        return [m for m in engine._network.modules() if isinstance(m, SharedExperts)]

    shares = [len(experts(engine)[0].gate_up) for engine in (*busy, idle)]
    assert shares == ([2, 2, 1] if family == "granitemoe" else [2, 1, 1])

    def logits(engine, prompt):
        engine.lockstep.begin_step(has_work=True)
        chunk = Chunk(prompt, 0, len(prompt), list(range(9)), len(prompt), SamplingParams(1))
        return engine.logits([chunk])[0]

    idle.lockstep.on_call = (called := threading.Event()).set
    assert not idle.lockstep.is_behind
    prompts = [list(range(3, 33)), [7]]
    results = threads.map(logits, busy, prompts)
    assert called.wait(60)
    assert idle.lockstep.is_behind
    assert idle.step([]) == []
    for result, prompt in zip(results, prompts, strict=True):
        expected = whole(torch.tensor([prompt])).logits[0, -1]
        torch.testing.assert_close(result, expected, atol=1e-4, rtol=1e-4)


def test_a_model_without_enough_experts_is_refused(tmp_path, plan_for):
    save_tiny(tmp_path / "dense")
    with pytest.raises(UsageError, match="needs a model with experts"):
        plan_for(tmp_path / "dense", enable_expert_parallel=True)
    save_tiny(tmp_path / "sparse", "mixtral")
    plan = plan_for(tmp_path / "sparse", enable_expert_parallel=True)
    with pytest.raises(UsageError, match="only 4 experts"):
        engine_kind(plan.settings).load(plan, plan.assignments[0], ThreadRank(0, 5, {}))
