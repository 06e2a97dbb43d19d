"""`kvferry bench overhead`: an engine's tokens a second behind kvferry, against the same alone."""

import time
from asyncio import gather
from dataclasses import dataclass
from random import Random
from statistics import median

import uvloop

from kvferry.bench.harness import OutputSettings, Round, medians, report, take_turns
from kvferry.cli.admin import DEFAULT_URL, base_url
from kvferry.cli.api_client import FAILURES, ApiClient, describe
from kvferry.cli.tables import table
from kvferry.config.bounds import PositiveInt, Text
from kvferry.protocol.errors import CommandError

_TARGET = 0.97
_TOKEN_IDS = range(100, 2000)


@dataclass(frozen=True)
class OverheadSettings:
    alone_url: Text
    """A server of the engine alone, such as `vllm serve`, with the same model and flags."""

    url: Text = DEFAULT_URL
    """A kvferry server with one instance of that engine."""

    requests: PositiveInt = 32
    """How many requests stream at once."""

    prompt_tokens: PositiveInt = 128
    """The length of each prompt."""

    output_tokens: PositiveInt = 256
    """The length of each answer."""

    rounds: PositiveInt = 5
    """In each, both servers have a turn. The figures are their medians."""


@dataclass(frozen=True)
class BenchOverheadSettings:
    benchmark: OverheadSettings
    output: OutputSettings


def bench_overhead(settings: BenchOverheadSettings) -> None:
    """Compare an engine's throughput behind kvferry with that of the same engine alone."""
    rounds = uvloop.run(_race(settings.benchmark))
    rates, shares = medians(rounds, rounds[0]), [one["kvferry"] / one["alone"] for one in rounds]
    text = (
        table(("server", "tokens/s"), ((name, f"{rate:,.1f}") for name, rate in rates.items())),
        f"\nBehind kvferry it gives {median(shares):.1%} ({min(shares):.1%} to {max(shares):.1%} "
        f"over the rounds). The target is {_TARGET:.0%}.",
    )
    report(settings.output.json, {"tokens_per_s": rates, "share": median(shares)}, text)


async def _race(settings: OverheadSettings) -> list[Round]:
    random = Random()  # With a fixed seed, a second run would find its prompts cached.

    async def turn(client: ApiClient, output_tokens: int = settings.output_tokens) -> float:
        prompts = [
            random.choices(_TOKEN_IDS, k=settings.prompt_tokens) for _ in range(settings.requests)
        ]
        try:
            model = (await client.call("/v1/models"))["data"][0]["id"]
            began = time.perf_counter()
            counts = await gather(*(_stream(client, model, p, output_tokens) for p in prompts))
        except FAILURES as error:
            raise CommandError(f"A request to {client.url} failed: {describe(error)}") from None
        return sum(counts) / (time.perf_counter() - began)

    async with (
        ApiClient(base_url(settings.url), keep_alive=False) as behind,
        ApiClient(base_url(settings.alone_url), keep_alive=False) as alone,
    ):
        for client in (behind, alone):
            await turn(client, 1)  # The first batch of a size may compile kernels.
        return await take_turns({"kvferry": behind, "alone": alone}, turn, settings.rounds)


async def _stream(client: ApiClient, model: str, prompt: list[int], output_tokens: int) -> int:
    """Returns how many tokens the server says that it made."""
    body = {
        "model": model,
        "prompt": prompt,
        "max_tokens": output_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    chunks = [chunk async for chunk in client.stream("/v1/completions", body)]
    return int(chunks[-1]["usage"]["completion_tokens"])
