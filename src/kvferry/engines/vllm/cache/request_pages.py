"""One request's pages in vLLM's scheduler, from its admission to its end or its preemption."""

from math import gcd
from typing import Any

from kvferry.engines.vllm.cache.block_index import BlockIndex, BlockUse
from kvferry.engines.vllm.cache.pages import Page, PageLayout
from kvferry.protocol.block_hashes import HashChain, blocks_for


class RequestPages:
    """Lists each page in the index once a step has filled it.

    vLLM reuses a window's or a state's page as soon as the request has passed it. So those that the
    last two block ends need are put in its prefix cache, and taken out again when they are passed.
    Those of the last one are pinned too, since a request mostly moves when memory is full.
    """

    def __init__(
        self, request: Any, chain: HashChain, layout: PageLayout, index: BlockIndex, manager: Any
    ) -> None:
        self.listed_tokens = 0
        self.reused_tokens: int = request.num_computed_tokens
        self._request = request
        self._chain = chain
        self._layout = layout
        self._index = index
        self._pool = manager.block_pool
        self._managers = manager.coordinator.single_type_managers
        self._admitted_tokens: int = request.num_tokens
        self._smallest_page = gcd(*(group.page_size for group in layout.groups))
        self._watched_tokens = 0
        self._uses: dict[Page, BlockUse] = {}
        self._cached: dict[Page, BlockUse] = {}
        self._pinned: list[Any] = []

    def watch(self, end: int, *, is_exact: bool) -> None:
        """A step is about to compute up to `end`. It `is_exact` unless it may reject guesses."""
        start, unit = self._watched_tokens, self._smallest_page
        if end % unit and blocks_for(end, unit) <= blocks_for(start, unit):
            return
        self._watched_tokens = max(start, end)
        for id, group in enumerate(self._layout.groups):
            table, size = self._table(id), group.page_size
            for position in range(start // size, min(blocks_for(end, size), len(table))):
                block, page_end = table[position], (position + 1) * size
                # A state is that at its page's end only if a step stops there, or vLLM says so.
                is_state_at_end = (is_exact and end == page_end) or (
                    block.block_hash_num_tokens == page_end
                )
                if not block.is_null and (is_state_at_end or not group.is_recurrent):
                    self._uses[Page(id, position)] = self._index.watch(id, block)

    def list_full_blocks(self) -> bool:
        """Returns whether there are new ones."""
        request, size = self._request, self._layout.block_size
        computed = request.num_computed_tokens - request.num_in_flight_tokens
        end = min(computed, request.num_tokens - 1) // size * size
        # Until a step of its own has finished, what it reused may be a neighbour's promise.
        if computed <= self.reused_tokens or end <= self.listed_tokens:
            return False
        pages = self._list(self.listed_tokens, end)
        self.listed_tokens = end
        for page in [page for page in self._cached if self._is_passed(page, end - size)]:
            self._uncache(self._cached.pop(page))
        for page in pages:
            if page.group in self._layout.bounded and not self._is_passed(page, end - size):
                self._cache(page)
        needed = (p for id in self._layout.bounded for p in self._layout.pages_of(id, 0, end))
        uses = filter(None, map(self._uses.get, needed))
        self._pool.touch(pinned := [use.block for use in uses if not use.is_over])
        self.unpin()
        self._pinned = pinned
        return True

    def unpin(self) -> None:
        self._pool.free_blocks(self._pinned)
        self._pinned = []

    def list_tail(self, tokens: int) -> None:
        """Called on any thread, once the token after these has been delivered.

        A step in flight writes only to later slots. But it does overwrite a recurrent state.
        """
        is_recurrent = any(group.is_recurrent for group in self._layout.groups)
        if tokens >= self._admitted_tokens and not is_recurrent:
            size = self._layout.block_size
            self._list(min(self.listed_tokens, tokens // size * size), tokens)

    def _list(self, start: int, end: int) -> list[Page]:
        pages = [
            page
            for id, group in enumerate(self._layout.groups)
            for position in range(start // group.page_size, blocks_for(end, group.page_size))
            if (page := Page(id, position)) in self._uses
        ]
        with self._index.lock:
            hashes = self._layout.hashes(self._chain, pages, end)
            for page, page_hash in zip(pages, hashes, strict=True):
                self._index.add(page_hash, self._uses[page])
        return pages

    def _is_passed(self, page: Page, tokens: int) -> bool:
        return page.position < self._layout.groups[page.group].first_needed(tokens)

    def _cache(self, page: Page) -> None:
        (id, position), use, table = page, self._uses[page], self._table(page.group)
        # vLLM must have passed it over, as it fails on a block that already has its hash.
        considered = self._managers[id].num_cached_block.get(self._request.request_id, 0)
        if position < considered and table[position] is use.block and not use.block.block_hash:
            size = self._layout.groups[id].page_size
            self._pool.cache_full_blocks(self._request, table, position, position + 1, size, id)
            self._cached[page] = use

    def _uncache(self, use: BlockUse) -> None:
        if not use.is_over:
            self._pool.evict_blocks({use.block.block_id})
            # Freed without a hash, it is the first to be reused.
            self._pool.touch([use.block])
            self._pool.free_blocks([use.block])

    def _table(self, id: int) -> Any:
        return self._managers[id].req_to_blocks.get(self._request.request_id, [])
