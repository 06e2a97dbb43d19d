"""The backends that need no library, and what is common to all. tests/cluster has the others."""

import asyncio
import sys
from contextlib import asynccontextmanager

import pytest

from kvferry.protocol.secret import Secret
from kvferry.transfer.backend import Site
from kvferry.transfer.courier import Courier
from kvferry.transfer.settings import TransferSettings
from tests.backends import BackendConformance


class TestBuiltIn(BackendConformance):
    @pytest.fixture(scope="class", params=["tcp", *["shm"] * (sys.platform == "linux")])
    @classmethod
    def backend(cls, request):
        return request.param


def courier(lend=None, **settings):
    return Courier(Site("127.0.0.1", Secret(b"ours"), TransferSettings(**settings), 4, lend))


@pytest.mark.skipif(sys.platform != "linux", reason="shm needs Linux")
def test_auto_takes_shm_within_a_machine_and_tcp_between_two():
    async def story():
        async with courier().listen() as near:
            far = near.replace("shm=", "shm=elsewhere")
            assert [courier().backend_for(source) for source in (near, far)] == ["shm", "tcp"]
            with pytest.raises(ConnectionError, match="shm can't reach another machine"):
                await anext(courier(migration_backend="shm").fetch(far, [b"k"]))

    asyncio.run(story())


@pytest.mark.skipif(sys.platform != "linux", reason="shm needs Linux")
def test_auto_turns_to_the_next_backend_for_a_pair_on_which_one_has_failed():
    @asynccontextmanager
    async def lend(keys):
        yield [memoryview(b"four")]

    async def story():
        reader = courier()
        async with courier(lend).listen() as sound:
            broken = sound.replace("kvferry-", "nobody-")
            with pytest.raises(ConnectionError):
                await anext(reader.fetch(broken, [b"k"]))
            assert [bytes(block) async for block in reader.fetch(broken, [b"k"])] == [b"four"]
            assert [reader.backend_for(source) for source in (sound, broken)] == ["shm", "tcp"]

    asyncio.run(story())


def test_a_kept_connection_that_the_lender_hangs_up_on_is_replaced_but_a_new_one_is_not():
    hang_ups = [False, True, False, True, True, False]

    @asynccontextmanager
    async def lend(keys):
        if hang_ups.pop(0):
            raise TimeoutError
        yield [memoryview(b"four")]

    async def story():
        reader = courier(migration_backend="tcp")
        async with courier(lend, migration_backend="tcp").listen() as source:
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
        async def lend(keys):
            asked.append(keys[0])
            if len(keys) > 1:
                await go_on.wait()
            yield [memoryview(b"four")] * len(keys)

        reader = courier(max_migration_concurrency=2, transfer_timeout_s=60)

        async def count(keys):
            return len([block async for block in reader.fetch(source, keys)])

        async with courier(lend, transfer_timeout_s=60).listen() as source:
            copies = [asyncio.create_task(count([key] * 9)) for key in (b"a", b"b", b"c")]
            for _ in range(3):
                assert await count([b"tail"]) == 1
            assert set(asked) == {b"a", b"b", b"tail"}
            go_on.set()
            assert await asyncio.gather(*copies) == [9] * 3

    asyncio.run(story())
