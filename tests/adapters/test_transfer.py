import asyncio
import random
from contextlib import suppress

import pytest

from kvferry.engines.sim.engine import SimMemory
from kvferry.transfer.tcp import TcpBackend


class End:
    """Holds the block n under the key bytes([n]), for n below 3."""

    def __init__(self, timeout_s=5.0):
        self.memory = SimMemory(4, block_size=4_000_000)  # more than a socket buffers
        self.backend = TcpBackend(self.lend, timeout_s)
        self.lent, self.returned = asyncio.Event(), asyncio.Event()

    async def lend(self, keys):
        self.lent.set()
        try:
            for block in [key[0] for key in keys if key[0] < 3]:
                yield self.memory.read(block)
        finally:
            self.returned.set()

    async def fetch(self, source, keys):
        keys, targets = [bytes([key]) for key in keys], iter([3, 1, 0])
        async for data in self.backend.fetch(source.backend.address, keys, self.memory.block_bytes):
            self.memory.write(block := next(targets), data)
            yield block


def test_the_prefix_that_the_source_holds_arrives_byte_for_byte():
    async def story():
        source, reader = End(), End()
        for block in range(3):
            source.memory.write(block, random.Random(block).randbytes(source.memory.block_bytes))
        serving = asyncio.create_task(source.backend.serve())
        assert [block async for block in reader.fetch(source, [2, 0, 9])] == [3, 1]
        assert bytes(reader.memory.read(3)) == bytes(source.memory.read(2))
        assert bytes(reader.memory.read(1)) == bytes(source.memory.read(0))
        await source.returned.wait()
        serving.cancel()

    asyncio.run(story())


def test_a_reader_gives_up_on_a_frozen_source():
    async def story():
        with pytest.raises(TimeoutError):
            await anext(End(timeout_s=0.1).fetch(End(), [0]))

    asyncio.run(story())


def test_a_source_that_dies_mid_copy_leaves_the_blocks_that_came_whole():
    async def story():
        source = End()
        serving = asyncio.create_task(source.backend.serve())
        blocks = End().fetch(source, [0, 1, 2])
        assert await anext(blocks) == 3
        serving.cancel()
        with suppress(asyncio.CancelledError):
            await serving
        with pytest.raises(ConnectionError):
            await anext(blocks)

    asyncio.run(story())


def test_a_source_takes_its_blocks_back_from_a_frozen_reader():
    async def story():
        source = End(timeout_s=1)
        serving = asyncio.create_task(source.backend.serve())
        blocks = End().fetch(source, [0, 1, 2])
        await anext(blocks)
        assert not source.returned.is_set()
        await source.returned.wait()
        assert not serving.done()

    asyncio.run(story())
