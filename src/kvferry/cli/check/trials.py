"""Runs requests, disturbs them, and gathers what there is to compare."""

import asyncio
import os
import signal
import uuid
from collections.abc import AsyncIterator, Collection
from contextlib import aclosing, asynccontextmanager
from random import Random
from typing import Any

import msgspec

from kvferry.cli.api_client import ApiClient, HttpStatusError
from kvferry.cli.check.verdicts import CheckedMove, Continuation, Pairs, Prediction, is_reused
from kvferry.launcher.launcher import Launcher
from kvferry.protocol.admin import RequestSummary
from kvferry.protocol.control import Copies, DigestBlocks, TakeCopies
from kvferry.protocol.errors import CommandError
from kvferry.rpc.addresses import LOOPBACK

_POSITIONS = 8
_TOP_TOKENS = 10
_MOST_OUTPUT = 4096
_REPEATED_SHARE = 0.1


class EndedEarlyError(CommandError):
    def __init__(self) -> None:
        super().__init__("the answer ended before it could be checked")


class OtherNodeError(CommandError):
    pass


class _Answer:
    """A streamed answer, which is read only as far as is needed."""

    def __init__(self, chunks: AsyncIterator[dict[str, Any]]) -> None:
        self.id = ""
        self.positions: list[Prediction] = []
        self._chunks = chunks

    async def read_to(self, count: int) -> list[Prediction]:
        while len(self.positions) < count:
            if not (chunk := await anext(self._chunks, None)):
                raise EndedEarlyError
            self.id, (choice,) = chunk["id"], chunk["choices"]
            tokens = choice["token_ids"]
            tops = choice["logprobs"]["top_logprobs"] if choice["logprobs"] else [{}] * len(tokens)
            self.positions += map(Prediction, tokens, tops)
        return self.positions[:count]


class Trials:
    def __init__(
        self,
        client: ApiClient,
        supervisor: Launcher,
        abilities: Collection[str],
        prompt_tokens: int,
        max_model_len: int,
    ) -> None:
        self._client = client
        self._supervisor = supervisor
        self._abilities = abilities
        self._prompt_tokens = prompt_tokens
        self._max_model_len = max_model_len
        self._random = Random(0)

    async def undisturbed(self) -> Pairs:
        prompt = self._prompt()
        async with self._answer(prompt) as answer:
            positions = await answer.read_to(1 + 2 * _POSITIONS)
        return await self._recomputed(prompt, positions, 1)

    async def move(self) -> CheckedMove:
        call, prompt = self._supervisor.channel.call, self._prompt()
        for instance in self._supervisor.connected("instance"):
            await call(instance, TakeCopies())
        async with self._answer(prompt) as answer:
            await answer.read_to(2)
            try:
                moved = await self._client.call(f"/admin/requests/{answer.id}/migrate", {})
            except HttpStatusError:
                if (await self._summary(answer))["state"] == "finished":
                    raise EndedEarlyError from None
                raise
            *_, before, attempt = moved["attempts"]
            positions = await answer.read_to(attempt["first_index"] + _POSITIONS)
        copies = msgspec.convert(await call(attempt["instance"], TakeCopies()), Copies)
        digest = DigestBlocks(list(set(copies.hashes)))
        sides = await asyncio.gather(*(call(a["instance"], digest) for a in (before, attempt)))
        pairs = await self._recomputed(prompt, positions, attempt["first_index"])
        return CheckedMove(attempt, pairs, list(zip(*sides, strict=True)), copies.duration_s)

    async def reuse_prefix(self) -> Continuation:
        prompt, salt = self._prompt(), uuid.uuid4().hex
        async with self._answer(prompt, salt, 1) as answer:
            await answer.read_to(1)
        # The scheduler may not yet know who has the prefix. At worst, each instance gets it.
        for _ in self._supervisor.connected("instance"):
            longer = prompt + self._prompt()[:_POSITIONS]
            async with self._answer(longer, salt, _POSITIONS) as answer:
                positions = await answer.read_to(_POSITIONS)
            if is_reused(attempt := (await self._summary(answer))["attempts"][0], len(prompt)):
                break
        return Continuation(attempt, await self._recomputed(longer, positions, 0))

    async def kill(self) -> Continuation:
        prompt = self._prompt()
        async with self._answer(prompt) as answer:
            await answer.read_to(2)
            victim = (await self._summary(answer))["attempts"][-1]["instance"]
            process = self._supervisor.processes[victim]
            if process.node != (self._supervisor.config.rpc.host or LOOPBACK):
                raise OtherNodeError(f"{victim} runs on another node, and so can't be killed")
            os.kill(process.pid, signal.SIGKILL)
            while (attempt := (await self._summary(answer))["attempts"][-1])["instance"] == victim:
                await answer.read_to(len(answer.positions) + 1)
            positions = await answer.read_to(attempt["first_index"] + _POSITIONS)
            attempt = (await self._summary(answer))["attempts"][-1]  # Now it has its pause.
        return Continuation(
            attempt, await self._recomputed(prompt, positions, attempt["first_index"])
        )

    async def _recomputed(
        self, prompt: list[int], positions: list[Prediction], start: int
    ) -> Pairs:
        """Pairs each position from `start` on with one that has the same tokens before it.

        In 16 bits the two may choose different tokens, and then the reference starts again.
        """
        pairs: Pairs = []
        while (index := start + len(pairs)) < len(positions):
            context, rest = prompt + [one.token for one in positions[:index]], positions[index:]
            async with self._answer(context, max_tokens=len(rest)) as reference:
                for count, position in enumerate(rest, 1):
                    pairs.append((position, expected := (await reference.read_to(count))[-1]))
                    if expected.token != position.token:
                        break
        return pairs

    def _prompt(self) -> list[int]:
        """Random tokens that end by repeating their start, so the answer depends on distant KV."""
        size = self._supervisor.deployment(None).planned.plan.vocab_size
        repeated = int(self._prompt_tokens * _REPEATED_SHARE)
        # Control tokens lie at either end of a vocabulary.
        tokens = self._random.choices(
            range(size // 50, size // 2), k=self._prompt_tokens - repeated
        )
        return tokens + tokens[:repeated]

    async def _summary(self, answer: _Answer) -> RequestSummary:
        summary: RequestSummary = await self._client.call(f"/admin/requests/{answer.id}")
        return summary

    @asynccontextmanager
    async def _answer(
        self, prompt: list[int], salt: str | None = None, max_tokens: int = _MOST_OUTPUT
    ) -> AsyncIterator[_Answer]:
        """Without a salt, it shares no cache with any other. It ends with the block."""
        optional = {
            "cache_salt": salt or uuid.uuid4().hex,
            "ignore_eos": True,
            "logprobs": _TOP_TOKENS,
        }
        body = {
            "prompt": prompt,
            "max_tokens": min(max_tokens, self._max_model_len - len(prompt)),
            "temperature": 0,
            "repetition_penalty": 1,
            "return_token_ids": True,
            "stream": True,
            **{name: value for name, value in optional.items() if name in self._abilities},
        }
        async with aclosing(self._client.stream("/v1/completions", body)) as chunks:
            yield _Answer(chunks)
