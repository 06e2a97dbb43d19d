"""`kvferry bench store`: how much sooner a first token comes when its KV is in the store."""

import time
from dataclasses import dataclass, replace
from random import Random
from statistics import median
from typing import NamedTuple

from kvferry.bench.harness import OutputSettings, report
from kvferry.cli.api_client import ApiClient
from kvferry.cli.own_cluster import with_own_cluster
from kvferry.cli.tables import table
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


@dataclass(frozen=True)
class BenchStoreSettings(ServeSettings):
    benchmark: PromptSettings
    output: OutputSettings


class _FirstToken(NamedTuple):
    ttft_s: float
    cached_tokens: int
    token: int


@dataclass(frozen=True)
class _Speedup:
    where: str
    ttft_ms: float
    speedup: float
    cached_tokens: float
    same_token: bool


def bench_store(settings: BenchStoreSettings) -> None:
    """Time a prompt's first token: computed, on another instance, and after a restart."""
    if not settings.store.kv_store:
        raise UsageError("This benchmark needs a --kv-store.")
    settings, own = replace(settings, policy=PolicySettings("round-robin")), settings.benchmark
    prompts = [Random().choices(range(1000, 5000), k=own.prompt_tokens) for _ in range(own.rounds)]
    answers = {at: list[_FirstToken]() for at in ("computed", "other instance", "after restart")}

    async def before_restart(client: ApiClient) -> None:
        for prompt in prompts:
            answers["computed"].append(await _first_token(client, prompt))
            # Each instance has a turn, while the prompt's last blocks are written.
            await _first_token(client, prompt[:1])
            await _first_token(client, prompt[:1])
            answers["other instance"].append(await _first_token(client, prompt))

    async def after_restart(client: ApiClient) -> None:
        answers["after restart"] = [await _first_token(client, prompt) for prompt in prompts]

    with_own_cluster(settings, before_restart)
    with_own_cluster(settings, after_restart)
    if not answers["after restart"]:
        raise CommandError("The benchmark was stopped.")
    rows = [_speedup(name, some, answers["computed"]) for name, some in answers.items()]
    cells = [
        (r.where, f"{r.ttft_ms:,.0f} ms", f"{r.speedup:.1f}x", r.cached_tokens, r.same_token)
        for r in rows
    ]
    headers = "", "first token", "sooner", "cached", "same token"
    report(settings.output.json, rows, (table(headers, cells), "\nThe target is 5 times sooner."))


def _speedup(where: str, answers: list[_FirstToken], computed: list[_FirstToken]) -> _Speedup:
    pairs = list(zip(answers, computed, strict=True))
    return _Speedup(
        where,
        median(answer.ttft_s for answer in answers) * 1000,
        median(first.ttft_s / answer.ttft_s for answer, first in pairs),
        median(answer.cached_tokens for answer in answers),
        all(answer.token == first.token for answer, first in pairs),
    )


async def _first_token(client: ApiClient, prompt: list[int]) -> _FirstToken:
    body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "return_token_ids": True}
    began, reply = time.monotonic(), await client.call("/v1/completions", body)
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return _FirstToken(time.monotonic() - began, cached, reply["choices"][0]["token_ids"][0])
