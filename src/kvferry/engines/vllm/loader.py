"""Brings a prefix's KV into vLLM: its full blocks into the cache, and its tail with its job."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass

from kvferry.engines.stream_engine import SHORT_BLOCKS, BlockSource, Job, Prefix, Preloaded
from kvferry.engines.vllm import wire
from kvferry.engines.vllm.cache.pages import PageLayout
from kvferry.engines.vllm.jobs import ONE_TOKEN, Jobs
from kvferry.protocol.block_hashes import HashChain

_TAIL_KEPT_S = 5.0
_ENDS_TRIED = 32
"""A source keeps windows and states near where a prompt or an answer ended, or not at all."""


@dataclass(eq=False)
class _Tail:
    prefix: Prefix
    start: int
    end: int
    pages: list[memoryview]


class Loader:
    def __init__(self, jobs: Jobs, hello: wire.SchedulerHello) -> None:
        self.layout = PageLayout(hello.groups)
        self.loads_tails = hello.loads_tails
        self._jobs = jobs
        self._size = self.layout.block_size
        self._tails: list[_Tail] = []

    def chain(self, prefix: Prefix) -> HashChain:
        return HashChain(self._jobs.root(prefix.root), prefix.tokens, self._size)

    async def preload(self, prefix: Prefix, source: BlockSource) -> Preloaded:
        chain, size, wanted = self.chain(prefix), self._size, len(prefix.tokens) - 1
        loaded = Preloaded(prefix.cached_tokens // size * size, 0)

        def is_short() -> bool:
            return prefix.runs_next and wanted - loaded.tokens < SHORT_BLOCKS * size

        if not is_short():
            end = await self._longest(chain, loaded.tokens, wanted // size * size, source)
            if end > loaded.tokens:
                loaded = await self._load_blocks(prefix, chain, end, source)
        if is_short() and self.loads_tails:
            tail = await self._fetch_tail(prefix, chain, loaded.tokens, source)
            if tail:
                self._tails.append(tail)
                asyncio.get_running_loop().call_later(_TAIL_KEPT_S, self._forget, tail)
                return Preloaded(tail.end, loaded.copied_blocks + len(tail.pages))
        return loaded

    @asynccontextmanager
    async def staging_tail(self, job: Job, tag: int) -> AsyncIterator[None]:
        """Within this, the job's first step starts from its tail, if one was fetched."""
        own = (t for t in self._tails if (t.prefix.root, t.prefix.tokens) == (job.root, job.tokens))
        if not (tail := next(own, None)):
            yield
            return
        self._forget(tail)
        try:
            await self._jobs.connectors.stage(tag, tail.start, tail.end, tail.pages)
            tail.pages.clear()
            yield
        finally:
            self._jobs.connectors.unstage(tag)

    async def _longest(self, chain: HashChain, start: int, end: int, source: BlockSource) -> int:
        """The longest prefix that `source` can serve in every group, or else `start`."""
        layout, size = self.layout, self._size
        if layout.full:
            pages = layout.pages_of(id := layout.full[-1], start, end)
            count = await source.count(layout.hashes(chain, pages, end))
            end = start + count * layout.groups[id].page_size // size * size
        if not layout.bounded:
            return end
        for length in range(end, start, -size)[:_ENDS_TRIED]:
            pages = layout.pages_of(layout.bounded[-1], 0, length)
            for edge in layout.hashes(chain, sorted({*pages[:1], *pages[-1:]}), length):
                if not await source.count([edge]):
                    break
            else:
                return length
        return start

    async def _load_blocks(
        self, prefix: Prefix, chain: HashChain, end: int, source: BlockSource
    ) -> Preloaded:
        """Sends a request for one token, and supplies its prompt's KV, which stays cached."""
        inbox = asyncio.Queue[wire.ConnectorEvent | None]()
        tokens, copied = prefix.tokens[: end + 1], 0
        job = Job(prefix.root, tokens, len(tokens), ONE_TOKEN, adapter=prefix.adapter)
        with self._jobs.listening(inbox.put_nowait) as tag:
            request = asyncio.create_task(self._jobs.run(job, tag, lambda _: None, preloads=True))
            request.add_done_callback(lambda _: inbox.put_nowait(None))
            try:
                if isinstance(event := await inbox.get(), wire.Offer):
                    if not (copied := await self._fill(chain, event, source)):
                        return Preloaded(event.start, 0)
                    event = await inbox.get()
                if not isinstance(event, wire.Scheduled):
                    await request
                    return Preloaded(0, copied)
                if event.reused_tokens == end:  # Otherwise it would compute the rest.
                    await request
                return Preloaded(event.reused_tokens, copied)
            finally:
                request.cancel()
                while not inbox.empty():
                    self._jobs.decline(inbox.get_nowait())

    async def _fill(self, chain: HashChain, offer: wire.Offer, source: BlockSource) -> int:
        """Returns how many pages have come, and are of use."""
        layout, connectors, written = self.layout, self._jobs.connectors, 0
        is_of_use_in_part = len(layout.groups) == 1 and not layout.bounded
        hashes = layout.hashes(chain, layout.pages(offer.start, offer.end), offer.end)
        try:
            if (count := await source.copy_directly(hashes, offer.locations)) < len(hashes):
                async with aclosing(source.read(hashes[count:])) as arriving:
                    count += await connectors.fill(offer.locations[count:], arriving)
            written = count if is_of_use_in_part or count == len(hashes) else 0
        finally:
            connectors.finish(offer, written)
        return written

    async def _fetch_tail(
        self, prefix: Prefix, chain: HashChain, start: int, source: BlockSource
    ) -> _Tail | None:
        """A source that has lost the partly filled block may still have the full one before it."""
        layout, wanted = self.layout, len(prefix.tokens) - 1
        for end in sorted({wanted, wanted // self._size * self._size} - {start}, reverse=True):
            hashes = layout.hashes(chain, layout.pages(start, end), end)
            if len(pages := [page async for page in source.read(hashes)]) == len(hashes):
                return _Tail(prefix, start, end, pages)
        return None

    def _forget(self, tail: _Tail) -> None:
        with suppress(ValueError):
            self._tails.remove(tail)
