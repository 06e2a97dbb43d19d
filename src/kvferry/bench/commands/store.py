"""`kvferry bench store`."""

import argparse
import os
import time
from dataclasses import dataclass, replace
from random import Random
from statistics import median
from typing import NamedTuple

import httpx

from kvferry.cli import results
from kvferry.cli.commands import Commands, add_command
from kvferry.cli.config import options
from kvferry.cli.own_cluster import OWN_CLUSTER, with_own_cluster
from kvferry.cli.tables import console, table
from kvferry.config.bounds import PositiveInt
from kvferry.launcher.settings import ServeSettings
from kvferry.protocol.errors import CommandError, UsageError
from kvferry.scheduler.settings import PolicySettings


@dataclass(frozen=True)
class PromptSettings:
    prompt_tokens: PositiveInt = 2000
    """The length of each prompt."""

    rounds: PositiveInt = 3
    """How many prompts. The figures are their medians."""

    json: bool = False
    """Print the figures as JSON, not as a table."""


@dataclass(frozen=True)
class BenchStoreSettings(ServeSettings):
    benchmark: PromptSettings


class _Answer(NamedTuple):
    ttft_s: float
    cached_tokens: int
    token: int


def register(commands: Commands) -> None:
    parser = add_command(commands, "store", bench_store)
    parser.usage = "kvferry bench store [MODEL] --kv-store URL [flags of serve]"
    options.add_flags(parser, BenchStoreSettings, OWN_CLUSTER)


def bench_store(args: argparse.Namespace) -> None:
    """Time a prompt's first token: computed, on another instance, and after a restart."""
    settings = options.load(BenchStoreSettings, args, os.environ, OWN_CLUSTER)
    if not settings.store.kv_store:
        raise UsageError("This benchmark needs a --kv-store.")
    settings, own = replace(settings, policy=PolicySettings("round-robin")), settings.benchmark
    prompts = [Random().choices(range(1000, 5000), k=own.prompt_tokens) for _ in range(own.rounds)]
    answers: dict[str, list[_Answer]] = {"computed": [], "other instance": [], "after restart": []}

    async def first_life(api: httpx.AsyncClient, admin: httpx.AsyncClient) -> None:
        for prompt in prompts:
            answers["computed"].append(await _ask(api, prompt))
            await _ask(api, prompt[:1])  # Two turns, while its last blocks are written.
            await _ask(api, prompt[:1])
            answers["other instance"].append(await _ask(api, prompt))

    async def second_life(api: httpx.AsyncClient, admin: httpx.AsyncClient) -> None:
        answers["after restart"] = [await _ask(api, prompt) for prompt in prompts]

    with_own_cluster(settings, first_life)
    with_own_cluster(settings, second_life)
    if not answers["after restart"]:
        raise CommandError("The benchmark was stopped.")
    rows = [_figures(name, some, answers["computed"]) for name, some in answers.items()]
    if own.json:
        results.print_json([row._asdict() for row in rows])
        return
    cells = [
        (r.where, f"{r.ttft_ms:,.0f} ms", f"{r.speedup:.1f}x", r.cached_tokens, r.same_token)
        for r in rows
    ]
    console.print(table(("", "first token", "sooner", "cached", "same token"), cells))
    console.print("\nThe target is 5 times sooner.")


class _Figures(NamedTuple):
    where: str
    ttft_ms: float
    speedup: float
    cached_tokens: float
    same_token: bool


def _figures(where: str, answers: list[_Answer], computed: list[_Answer]) -> _Figures:
    pairs = list(zip(answers, computed, strict=True))
    return _Figures(
        where,
        median(answer.ttft_s for answer in answers) * 1000,
        median(first.ttft_s / answer.ttft_s for answer, first in pairs),
        median(answer.cached_tokens for answer in answers),
        all(answer.token == first.token for answer, first in pairs),
    )


async def _ask(api: httpx.AsyncClient, prompt: list[int]) -> _Answer:
    body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "return_token_ids": True}
    began, reply = time.monotonic(), (await api.post("/v1/completions", json=body)).json()
    if "error" in reply:
        raise CommandError(reply["error"]["message"])
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return _Answer(time.monotonic() - began, cached, reply["choices"][0]["token_ids"][0])
