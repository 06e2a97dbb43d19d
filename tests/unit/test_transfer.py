"""The backends that need no library, and what is common to all. tests/cluster has the others."""

import asyncio
import sys
from contextlib import asynccontextmanager

import pytest

from kvferry.kv.transfer.backend import TransferContext
from kvferry.kv.transfer.kv_transfer import KVTransfer
from kvferry.kv.transfer.settings import TransferSettings
from kvferry.rpc.auth import Secret
from tests.backends import BackendConformance


class TestBuiltIn(BackendConformance):
    @pytest.fixture(
        scope="class", params=["tcp", "tcp, plain", *["shm"] * (sys.platform == "linux")]
    )
    @classmethod
    def backend(cls, request):
        return request.param


def transfer(pin_blocks=None, **settings):
    return KVTransfer(
        TransferContext("127.0.0.1", Secret(b"ours"), TransferSettings(**settings), 4, pin_blocks)
    )


@pytest.mark.skipif(sys.platform != "linux", reason="shm needs Linux")
def test_auto_takes_shm_within_a_machine_and_tcp_between_two():
    async def story():
        async with transfer().listen() as near:
            far = near.replace("shm=", "shm=elsewhere")
            assert [transfer().backend_for(source) for source in (near, far)] == ["shm", "tcp"]
            with pytest.raises(ConnectionError, match="shm can't reach another machine"):
                await anext(transfer(migration_backend="shm").fetch(far, [b"k"]))

    asyncio.run(story())


@pytest.mark.skipif(sys.platform != "linux", reason="shm needs Linux")
def test_auto_turns_to_the_next_backend_for_a_pair_on_which_one_has_failed():
    @asynccontextmanager
    async def pin_blocks(hashes):
        yield [memoryview(b"four")]

    async def story():
        reader = transfer()
        async with transfer(pin_blocks).listen() as sound:
            broken = sound.replace("kvferry-", "nobody-")
            with pytest.raises(ConnectionError):
                await anext(reader.fetch(broken, [b"k"]))
            assert [bytes(block) async for block in reader.fetch(broken, [b"k"])] == [b"four"]
            assert [reader.backend_for(source) for source in (sound, broken)] == ["shm", "tcp"]

    asyncio.run(story())


def test_a_kept_connection_that_the_source_hangs_up_on_is_replaced_but_a_new_one_is_not():
    hang_ups = [False, True, False, True, True, False]

    @asynccontextmanager
    async def pin_blocks(hashes):
        if hang_ups.pop(0):
            raise TimeoutError
        yield [memoryview(b"four")]

    async def story():
        reader = transfer(migration_backend="tcp")
        async with transfer(pin_blocks, migration_backend="tcp").listen() as source:
            for _ in range(2):
                assert [bytes(block) async for block in reader.fetch(source, [b"k"])] == [b"four"]
            with pytest.raises(ConnectionError):
                await anext(reader.fetch(source, [b"k"]))
        assert hang_ups == [False]

    asyncio.run(story())


def test_migrations_past_the_limit_wait_their_turn_but_a_tail_does_not():
    async def story():
        asked, go_on = [], asyncio.Event()

        @asynccontextmanager
        async def pin_blocks(hashes):
            asked.append(hashes[0])
            if len(hashes) > 1:
                await go_on.wait()
            yield [memoryview(b"four")] * len(hashes)

        reader = transfer(max_migration_concurrency=2, transfer_timeout_s=60)

        async def count(hashes):
            return len([block async for block in reader.fetch(source, hashes)])

        async with transfer(pin_blocks, transfer_timeout_s=60).listen() as source:
            copies = [asyncio.create_task(count([name] * 9)) for name in (b"a", b"b", b"c")]
            for _ in range(3):
                assert await count([b"tail"]) == 1
            assert set(asked) == {b"a", b"b", b"tail"}
            go_on.set()
            assert await asyncio.gather(*copies) == [9] * 3

    asyncio.run(story())
