"""`kvferry bench engine`: an engine and its batcher, against transformers and llama.cpp."""

import asyncio
import logging
import math
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from random import Random
from statistics import median
from typing import Any

from rich.console import RenderableType

from kvferry.bench.harness import OutputSettings, medians, report, take_turns, timed
from kvferry.bench.servers import free_port, other_server
from kvferry.cli.api_client import ApiClient
from kvferry.cli.tables import table
from kvferry.config.bounds import PositiveInt, Text
from kvferry.config.files import user_path, user_program
from kvferry.engines.plan import Plan, engine_kind, plan_for_timing
from kvferry.engines.settings import EngineSettings
from kvferry.engines.step_engine import Engine
from kvferry.engines.stream_engine import StreamEngine
from kvferry.instance.actions import BackgroundSwaps, Step, Swaps
from kvferry.instance.step_core import StepCore
from kvferry.models.settings import ModelSettings
from kvferry.processes import start_command
from kvferry.protocol.actions import Action, Send
from kvferry.protocol.errors import CommandError, UsageError
from kvferry.protocol.messages import Output, Run
from kvferry.protocol.types import Context, SamplingParams
from kvferry.rpc.addresses import LOOPBACK
from kvferry.simulator.parallel import workers

log = logging.getLogger(__name__)

Workload = list[tuple[list[int], int]]
"""Prompts, each with the number of tokens to generate."""
Contender = Callable[[Workload], Awaitable[None]]

_PROMPTS, _OUTPUTS = (8, 200), (8, 64)
_LONGEST = _PROMPTS[1] + _OUTPUTS[1]
_ALONE = 32, 64


@dataclass(frozen=True)
class RaceSettings:
    instances: PositiveInt | None = None
    """How many instances share this machine, as for serve. One runs, on its share of the cores."""

    requests: PositiveInt = 32
    """Requests in the mixed batch."""

    rounds: PositiveInt = 3
    """How often the contenders take turns."""

    gguf: Text | None = None
    """The same model at the same precision, for llama.cpp. Without it, llama.cpp is left out."""

    llama_command: Text = "llama-server"
    """llama.cpp's server program."""


@dataclass(frozen=True)
class BenchEngineSettings:
    model: ModelSettings
    engine: EngineSettings
    benchmark: RaceSettings
    output: OutputSettings


@dataclass(frozen=True)
class Speeds:
    requests: int
    tokens_per_s: dict[str, float]
    times_generate: dict[str, float]
    """The median over rounds, in each of which all contenders ran."""


def bench_engine(settings: BenchEngineSettings) -> None:
    """Race the torch engine against transformers' generate, and llama.cpp."""
    race = settings.benchmark
    settings.engine.check()
    if settings.engine.engine not in ("auto", "torch"):
        raise UsageError("bench engine is for --engine torch. Try bench serve.")
    llama = _llama_command(race.llama_command, race.gguf) if race.gguf else None
    plan = plan_for_timing(settings.model, settings.engine, race.instances)
    log.info("Racing for %d rounds. On a CPU that takes a few minutes", race.rounds)
    with workers(1) as pool:
        speeds = pool.submit(_worker_main, plan, race, llama).result()

    rows = [
        (one.requests, name, f"{rate:.1f}", f"{one.times_generate[name]:.2f}")
        for one in speeds
        for name, rate in one.tokens_per_s.items()
    ]
    text: tuple[RenderableType, ...] = (
        table(("requests", "contender", "tokens a second", "times generate"), rows),
        "\nThe targets are 1.2 times generate for one request, and 3 times for 32.",
        *([] if llama else ["To race llama.cpp too, give the model in its format as --gguf."]),
    )
    report(settings.output.json, {"races": speeds}, text)


def _llama_command(command: str, gguf: str) -> list[str]:
    if not (path := user_path(gguf)).is_file():
        raise UsageError(f"--gguf {gguf} isn't a file.")
    if not (program := user_program(command)):
        raise UsageError(
            f"There is no program {command}. Install llama.cpp, which conda-forge has, and give "
            "its llama-server as --llama-command."
        )
    return [program, "--model", str(path)]


def _worker_main(plan: Plan, race: RaceSettings, llama: list[str] | None) -> list[Speeds]:
    """Runs in a process of its own, which takes one instance's share of the cores."""
    os.environ.update((assignment := plan.assignments[0]).environment)
    engine = engine_kind(plan.settings).load(plan, assignment)
    assert not isinstance(engine, StreamEngine)
    if min(engine.capacity.longest, plan.max_model_len) < _LONGEST:
        raise UsageError(f"The benchmark needs room for {_LONGEST} tokens.")
    contenders: dict[str, Contender] = {
        "kvferry": partial(_run_kvferry, engine),
        "generate": partial(_run_generate, _load_with_transformers(plan)),
    }

    async def race_all() -> list[Speeds]:
        async with AsyncExitStack() as stack:
            if llama:
                server = _llama_server(llama, plan, race.requests)
                contenders["llama.cpp"] = partial(
                    _run_llama, await stack.enter_async_context(server)
                )
            for contender in contenders.values():
                await contender([([0] * 8, 2)])
            workloads = _workloads(plan.vocab_size, race.requests)
            return [await _race(contenders, workload, race.rounds) for workload in workloads]

    return asyncio.run(race_all())


def _workloads(vocab_size: int, batch: int) -> list[Workload]:
    random = Random(1)

    def log_uniform(low: int, high: int) -> int:
        return round(math.exp(random.uniform(math.log(low), math.log(high))))

    mixed = [(log_uniform(*_PROMPTS), log_uniform(*_OUTPUTS)) for _ in range(batch)]
    return [
        [(random.choices(range(vocab_size), k=prompt), output) for prompt, output in sizes]
        for sizes in ([_ALONE], mixed)
    ]


async def _race(contenders: dict[str, Contender], workload: Workload, rounds: int) -> Speeds:
    times = await take_turns(contenders, lambda run: timed(run(workload)), rounds, alternate=False)
    tokens = sum(count for _, count in workload)
    return Speeds(
        len(workload),
        {name: tokens / seconds for name, seconds in medians(times, contenders).items()},
        {name: median(one["generate"] / one[name] for one in times) for name in contenders},
    )


async def _run_kvferry(engine: Engine, workload: Workload) -> None:
    core, actions, left = StepCore(engine.capacity), list[Action](), sum(n for _, n in workload)
    for number, (prompt, count) in enumerate(workload):
        context = Context(str(number), number, b"", prompt, 0, None)
        run = Run(context, len(prompt), SamplingParams(count, temperature=0), 0, stays=True)
        actions += core.handle("gateway", run, 0)
    while left:
        match actions.pop(0):
            case Swaps(swaps):
                engine.swap(swaps)
            case BackgroundSwaps(swaps):
                engine.swap(swaps)
                actions += core.swapped(0)
            case Step(batch):
                actions += core.stepped(engine.step(batch), 0)
            case Send(message=Output(deltas)):
                left -= sum(len(delta.tokens) for delta in deltas)


def _load_with_transformers(plan: Plan) -> Any:
    from transformers import AutoModelForCausalLM, logging

    logging.disable_progress_bar()  # Its lock would be reported as leaked when the worker ends.
    model: Any = AutoModelForCausalLM.from_pretrained(plan.model.folder, dtype=plan.settings.dtype)
    return model.to(plan.assignments[0].devices[0])


async def _run_generate(model: Any, workload: Workload) -> None:
    """One padded batch, which runs until its longest answer is done."""
    import torch
    from transformers import GenerationConfig

    width = max(len(prompt) for prompt, _ in workload)
    ids = [[0] * (width - len(prompt)) + prompt for prompt, _ in workload]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt, _ in workload]
    longest = max(count for _, count in workload)
    model.generation_config = GenerationConfig(max_new_tokens=longest, pad_token_id=0)
    tensor = partial(torch.tensor, device=model.device)
    output = model.generate(tensor(ids), attention_mask=tensor(mask)).tolist()
    assert len(output[0]) == width + longest


@asynccontextmanager
async def _llama_server(command: list[str], plan: Plan, slots: int) -> AsyncIterator[ApiClient]:
    port, threads = free_port(), plan.assignments[0].environment["OMP_NUM_THREADS"]
    kv = "f32" if plan.settings.dtype == "float32" else "f16"  # its default 16-bit type
    flags = (
        f"--host {LOOPBACK} --port {port} --threads {threads} --parallel {slots} "
        f"--ctx-size {slots * (_LONGEST + 1)} --cache-type-k {kv} --cache-type-v {kv} "
        f"--cache-ram 0 --threads-http {slots + 2}"
    )
    start = partial(start_command, *command, *flags.split())
    async with (
        other_server("llama-server", start, port, lambda client: client.read("/health")) as server,
        # The other contenders block the event loop, so a connection could close unnoticed.
        ApiClient(server.client.url, keep_alive=False) as client,
    ):
        yield client


async def _run_llama(client: ApiClient, workload: Workload) -> None:
    async def complete(prompt: list[int], count: int) -> None:
        body = {"prompt": prompt, "n_predict": count, "temperature": 0, "ignore_eos": True}
        reply = await client.call("/completion", body | {"cache_prompt": False})
        if reply.get("tokens_predicted") != count:
            raise CommandError(f"llama-server didn't give {count} tokens: {str(reply)[:300]}")

    await asyncio.gather(*(complete(*request) for request in workload))
