"""An engine under its batcher, beside transformers' `generate` and llama.cpp."""

import math
import os
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any

from kvferry.bench.llama import LlamaServer
from kvferry.engines.plan import Plan, engine_kind
from kvferry.engines.step_engine import Engine
from kvferry.engines.stream_engine import StreamEngine
from kvferry.instance.actions import Step, Swaps
from kvferry.instance.step_core import StepCore
from kvferry.protocol.actions import Action, Send
from kvferry.protocol.errors import UsageError
from kvferry.protocol.messages import Output, Run
from kvferry.protocol.types import Context, SamplingParams

Ask = tuple[list[int], int]
"""A prompt, and how many tokens to answer with."""

_PROMPTS, _OUTPUTS = (8, 200), (8, 64)
_LONGEST = _PROMPTS[1] + _OUTPUTS[1]
_ALONE = 32, 64


@dataclass(frozen=True)
class Speeds:
    requests: int
    tokens_per_s: dict[str, float]
    times_generate: dict[str, float]
    """The median over rounds, in each of which all contenders ran."""


def compare(plan: Plan, batch: int, rounds: int, llama: LlamaServer | None) -> list[Speeds]:
    """Runs in a process of its own, which takes one instance's share of the cores."""
    os.environ.update((assignment := plan.assignments[0]).environment)
    engine = engine_kind(plan.settings).load(plan, assignment)
    assert not isinstance(engine, StreamEngine)
    if min(engine.capacity.longest, plan.max_model_len) < _LONGEST:
        raise UsageError(f"The benchmark needs room for {_LONGEST} tokens.")
    contenders: dict[str, Callable[[list[Ask]], None]] = {
        "kvferry": partial(_serve, engine),
        "generate": partial(_generate, _stock(plan)),
    }
    with ExitStack() as stack:
        if llama:
            threads = assignment.environment["OMP_NUM_THREADS"]
            contenders["llama.cpp"] = stack.enter_context(llama.running(threads, batch, _LONGEST))
        for contender in contenders.values():
            contender([([0] * 8, 2)])
        return [_race(contenders, asks, rounds) for asks in _workloads(plan.vocab_size, batch)]


def _workloads(vocab_size: int, batch: int) -> list[list[Ask]]:
    random = Random(1)

    def log_uniform(low: int, high: int) -> int:
        return round(math.exp(random.uniform(math.log(low), math.log(high))))

    mixed = [(log_uniform(*_PROMPTS), log_uniform(*_OUTPUTS)) for _ in range(batch)]
    return [
        [(random.choices(range(vocab_size), k=prompt), output) for prompt, output in sizes]
        for sizes in ([_ALONE], mixed)
    ]


def _race(
    contenders: dict[str, Callable[[list[Ask]], None]], asks: list[Ask], rounds: int
) -> Speeds:
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            began = time.perf_counter()
            contender(asks)
            seconds[name].append(time.perf_counter() - began)
    tokens = sum(count for _, count in asks)
    return Speeds(
        len(asks),
        {name: tokens / statistics.median(own) for name, own in seconds.items()},
        {
            name: statistics.median(g / s for g, s in zip(seconds["generate"], own, strict=True))
            for name, own in seconds.items()
        },
    )


def _serve(engine: Engine, asks: list[Ask]) -> None:
    core, actions, left = StepCore(engine.capacity), list[Action](), sum(n for _, n in asks)
    for number, (prompt, count) in enumerate(asks):
        context = Context(str(number), number, b"", prompt, 0, None)
        run = Run(context, len(prompt), SamplingParams(count, temperature=0), 0, stays=True)
        actions += core.handle("gateway", run, 0)
    while left:
        match actions.pop(0):
            case Swaps(swaps):
                engine.swap(swaps)
            case Step(batch):
                actions += core.stepped(engine.step(batch), 0)
            case Send(message=Output(deltas)):
                left -= sum(len(delta.tokens) for delta in deltas)


def _stock(plan: Plan) -> Any:
    from transformers import AutoModelForCausalLM

    network: Any = AutoModelForCausalLM.from_pretrained(
        plan.model.folder, dtype=plan.settings.dtype
    )
    return network.to(plan.assignments[0].devices[0])


def _generate(network: Any, asks: list[Ask]) -> None:
    """One padded batch, which runs until its longest answer is done."""
    import torch
    from transformers import GenerationConfig

    width = max(len(prompt) for prompt, _ in asks)
    ids = [[0] * (width - len(prompt)) + prompt for prompt, _ in asks]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt, _ in asks]
    longest = max(count for _, count in asks)
    network.generation_config = GenerationConfig(max_new_tokens=longest, pad_token_id=0)
    tensor = partial(torch.tensor, device=network.device)
    output = network.generate(tensor(ids), attention_mask=tensor(mask)).tolist()
    assert len(output[0]) == width + longest
