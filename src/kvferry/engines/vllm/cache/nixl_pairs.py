"""A worker's ends of its NIXL pairs, through which its shards go from one device to another.

NIXL can't cancel a transfer, so it never touches the cache. Each pair has a buffer on the device.
The buffers are allocated once, so that moves can't exhaust the device's memory.

Between GPUs of one machine, closing a reader's agent doesn't stop a write. So a source begins none
after its deadline, and a reader's buffer stays unused until long after that.
"""

import asyncio
import time
from bisect import insort
from operator import itemgetter

from kvferry.engines.vllm.cache.block_index import Location
from kvferry.engines.vllm.cache.shards import BlockShards
from kvferry.kv.transfer.nixl_agent import Agent, Card

MOST_PAIRS = 8
_RESTING_TIMEOUTS = 15


class NixlPairs:
    """Its methods raise `OSError` or `RuntimeError` if NIXL or the device fails."""

    def __init__(self, shards: BlockShards, batch_pages: int, timeout_s: float) -> None:
        self._shards = shards
        self._timeout_s = timeout_s
        # Find a fault before memory is set aside.
        Agent(shards.device_rows(1)).close()
        self._free = [(0.0, shards.device_rows(batch_pages)) for _ in range(MOST_PAIRS)]
        """Each buffer with the time from which it may be used, earliest first."""
        self._readers: set[int] = set()
        self._agents: dict[int, Agent] = {}

    def open(self, pair: int, reader: Card | None) -> Card:
        """The source's end is given the card of the reader's."""
        if not self._free or self._free[0][0] > time.monotonic():
            raise ConnectionError(f"all {MOST_PAIRS} of its buffers are in use")
        self._agents[pair] = agent = Agent(self._free[0][1])
        del self._free[0]
        if reader:
            agent.meet(reader)
        else:
            self._readers.add(pair)
        return agent.card

    def push(self, pair: int, locations: list[Location], deadline: float) -> None:
        """Copies the pages in these locations to the reader's buffer."""
        agent, size = self._agents[pair], len(locations) * self._shards.shard_bytes
        self._shards.gather(locations, agent.buffer)
        if (left_s := deadline - time.monotonic()) <= 0:
            raise TimeoutError
        asyncio.run(asyncio.wait_for(agent.write(0, size), left_s))

    def scatter(self, pair: int, locations: list[Location]) -> None:
        """Puts what the source has pushed in these locations."""
        self._shards.scatter(locations, self._agents[pair].buffer)

    def close(self, pair: int) -> None:
        if agent := self._agents.pop(pair, None):
            agent.close()
            rest_s = _RESTING_TIMEOUTS * self._timeout_s * (pair in self._readers)
            self._readers.discard(pair)
            insort(self._free, (time.monotonic() + rest_s, agent.buffer), key=itemgetter(0))
