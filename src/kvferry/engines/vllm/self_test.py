"""Proves at start that KV survives a copy out of vLLM and into it.

A prompt runs under one root. Its pages are then loaded under another, which shares nothing with it,
by each path that a move takes. The same bytes must be there, and give the same next token.
"""

import random
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from msgspec.structs import replace

from kvferry.engines.stream_engine import (
    Job,
    JobEvent,
    JobStarted,
    OnJobEvent,
    Prefix,
    Produced,
)
from kvferry.engines.vllm.connectors import Connectors
from kvferry.engines.vllm.jobs import ONE_TOKEN
from kvferry.engines.vllm.loader import Loader
from kvferry.kv.blocks import Blocks
from kvferry.kv.transfer.kv_transfer import KVTransfer
from kvferry.protocol.block_hashes import BlockHash

Generate = Callable[[Job, OnJobEvent], Awaitable[None]]

_BLOCKS = 3
_VOCABULARY = range(10, 100)
_TOP = 5
_TOLERANCE = 0.1
"""Both runs compute the same tokens in the same shapes, but some kernels add in any order."""


class _NextToken(NamedTuple):
    reused_tokens: int
    top: list[tuple[int, float]]


class _Direct(NamedTuple):
    """The way from a vLLM's own workers back to them."""

    transfer: KVTransfer
    address: str
    originals: dict[BlockHash, BlockHash]


class _Copies:
    """A source that holds pages under the hashes of another root."""

    def __init__(self, pages: dict[BlockHash, memoryview], direct: _Direct | None) -> None:
        self._pages = pages
        self._direct = direct

    async def count(self, hashes: list[BlockHash]) -> int:
        return next((n for n, one in enumerate(hashes) if one not in self._pages), len(hashes))

    async def read(self, hashes: list[BlockHash]) -> Blocks:
        for page_hash in [] if self._direct else hashes[: await self.count(hashes)]:
            yield self._pages[page_hash]

    async def copy_directly(self, hashes: list[BlockHash], places: list[Any]) -> int:
        if not self._direct:
            return 0
        transfer, address, originals = self._direct
        fetch = transfer.fetch(address, [originals[one] for one in hashes], places)
        return len([place async for place in fetch])


class SelfTest:
    def __init__(
        self, generate: Generate, loader: Loader, connectors: Connectors, longest: int
    ) -> None:
        """A request can have `longest` tokens."""
        self._size = size = loader.layout.block_size
        self._length = min(_BLOCKS, (longest - 2) // size) * size + 1
        self._generate = generate
        self._loader = loader
        self._connectors = connectors

    async def why_failed(self) -> str:
        """Returns an empty string if KV can move."""
        if self._length <= self._size:
            return "no request is longer than one block"
        tokens = random.Random(0).choices(_VOCABULARY, k=self._length)
        why = await self._why_wrong(Prefix(b"self-test of blocks", tokens))
        if not why and self._loader.loads_tails:
            tail = Prefix(b"self-test of a tail", tokens[: self._size + 1], runs_next=True)
            why = await self._why_wrong(tail)
        return why and f"in the self-test at start, KV {why}"

    async def why_direct_failed(self, transfer: KVTransfer) -> str:
        # With other tokens, so that what an earlier test left in a block can't pass for a copy.
        tokens = random.Random(1).choices(_VOCABULARY, k=self._length)
        async with transfer.listen() as address:
            copy = Prefix(b"self-test of direct copies", tokens)
            try:
                why = await self._why_wrong(copy, _Direct(transfer, address, {}))
            except OSError as error:
                why = f"couldn't be copied ({error!r})"
        return why and f"in the self-test at start, KV {why}"

    async def _why_wrong(self, copy: Prefix, direct: _Direct | None = None) -> str:
        original = replace(copy, root=copy.root + b", the original")
        await self._answer(original)
        expected = await self._answer(original)
        pages, hashes = await self._connectors.read(self._hashes(original)), self._hashes(copy)
        if len(pages) < len(hashes) or not expected.reused_tokens:
            return "couldn't be read out of vLLM"
        if direct:
            direct.originals.update(zip(hashes, self._hashes(original), strict=True))
        await self._loader.preload(copy, _Copies(dict(zip(hashes, pages, strict=True)), direct))
        answer = await self._answer(copy)
        if answer.reused_tokens < expected.reused_tokens:
            return "that was copied into vLLM wasn't used"
        if list(map(bytes, await self._connectors.read(hashes))) != list(map(bytes, pages)):
            return "that was copied into vLLM came out changed"
        is_same = _agree(answer.top, expected.top)
        return "" if is_same else "that was copied into vLLM gave another answer"

    def _hashes(self, prefix: Prefix) -> list[BlockHash]:
        layout, end = self._loader.layout, len(prefix.tokens) - 1
        return layout.hashes(self._loader.chain(prefix), layout.pages(0, end), end)

    async def _answer(self, prefix: Prefix) -> _NextToken:
        events: list[JobEvent] = []
        sampling = replace(ONE_TOKEN, logprobs=_TOP)
        await self._generate(
            Job(prefix.root, prefix.tokens, len(prefix.tokens), sampling), events.append
        )
        reused = (event.reused_tokens for event in events if isinstance(event, JobStarted))
        found = (e.logprobs[0].top for e in events if isinstance(e, Produced) and e.logprobs)
        return _NextToken(next(reused, 0), next(found, []))


def _agree(one: list[tuple[int, float]], other: list[tuple[int, float]]) -> bool:
    """A token that only one has among its best must be in a near-tie with the other's last."""
    if not one or not other:
        return False
    last, theirs = other[-1][1], dict(other)
    return all(abs(value - theirs.get(token, last)) <= _TOLERANCE for token, value in one)
