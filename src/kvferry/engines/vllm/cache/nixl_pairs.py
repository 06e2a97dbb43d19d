"""A worker's ends of its NIXL pairs, through which its shards go from one device to another.

NIXL can't cancel a transfer, so it never touches the cache. Each pair has a buffer on the device.
The buffers are allocated once, so that moves can't exhaust the device's memory.
"""

import asyncio
from collections import deque

from kvferry.engines.vllm.cache.block_index import Location
from kvferry.engines.vllm.cache.shards import BlockShards
from kvferry.kv.transfer.nixl_agent import Agent, Card

MOST_PAIRS = 8


class NixlPairs:
    """Its methods raise `OSError` or `RuntimeError` if NIXL or the device fails."""

    def __init__(self, shards: BlockShards, batch_pages: int, timeout_s: float) -> None:
        self._shards = shards
        self._timeout_s = timeout_s
        # Find a fault before memory is set aside.
        Agent(shards.device_rows(1)).close()
        self._free = deque(shards.device_rows(batch_pages) for _ in range(MOST_PAIRS))
        self._agents: dict[int, Agent] = {}

    def open(self, pair: int, reader: Card | None) -> Card:
        """The source's end is given the card of the reader's."""
        if not self._free:
            raise ConnectionError(f"all {MOST_PAIRS} of its buffers are in use")
        self._agents[pair] = agent = Agent(self._free[0])
        self._free.popleft()
        if reader:
            agent.meet(reader)
        return agent.card

    def push(self, pair: int, locations: list[Location]) -> None:
        """Copies the pages in these locations to the reader's buffer."""
        agent, size = self._agents[pair], len(locations) * self._shards.shard_bytes
        self._shards.gather(locations, agent.buffer)
        asyncio.run(asyncio.wait_for(agent.write(0, size), self._timeout_s))

    def scatter(self, pair: int, locations: list[Location]) -> None:
        """Puts what the source has pushed in these locations."""
        self._shards.scatter(locations, self._agents[pair].buffer)

    def close(self, pair: int) -> None:
        if agent := self._agents.pop(pair, None):
            agent.close()
            self._free.append(agent.buffer)
