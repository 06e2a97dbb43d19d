"""The parts of the KV store that need no server."""

import asyncio
import threading

import pytest

from kvferry.instance.store_policy import StoreCostModel
from kvferry.kv.store import values
from kvferry.kv.store.client import StoreClient
from kvferry.kv.store.registry import checked_url, describe
from kvferry.kv.store.session import StoreSession
from kvferry.kv.store.settings import StoreSettings
from kvferry.protocol.errors import UsageError
from kvferry.protocol.events import StoreWriteDropped

HASH, BLOCK = b"k" * 24, memoryview(bytes(range(64)))


def sealed(block_hash=HASH):
    values.seal(block_hash, value := values.copy_out(block_hash, BLOCK))
    return value


def test_a_value_opens_only_whole_and_under_its_own_block_hash():
    value = sealed()
    assert values.unseal(HASH, value, 64) == BLOCK
    assert values.size_of(values.name_of(HASH, 64)) == len(value)
    assert values.unseal(b"j" * 24, value, 64) is None
    assert values.unseal(HASH, value, 32) is None
    for index in range(len(value)):
        assert values.unseal(HASH, value[:index], 64) is None
        value[index] ^= 1
        assert values.unseal(HASH, value, 64) is None
        value[index] ^= 1


def test_a_value_of_another_version_is_a_miss(monkeypatch):
    value, name = sealed(), values.name_of(HASH, 64)
    monkeypatch.setattr(values, "_VERSION", 2)
    assert values.unseal(HASH, value, 64) is None
    assert values.name_of(HASH, 64) != name


def test_a_full_write_queue_drops_and_counts():
    async def overfill():
        client = StoreClient(
            StoreSettings("redis://x", kv_store_queue=2), "i", 64, None, events.append
        )
        for count in range(1, 5):
            client.keep([HASH] * count)

    events = []
    asyncio.run(overfill())
    assert events == [StoreWriteDropped("i", 3), StoreWriteDropped("i", 4)]


def test_the_store_is_skipped_while_computing_is_faster_and_then_tried_again():
    cost_model = StoreCostModel()
    assert cost_model.favours_loading(16, None, now=0)
    cost_model.note_load(0, duration_s=0.005, now=0)
    assert [cost_model.favours_loading(tokens, tokens * 1e-4, now=1) for tokens in (32, 64)] == [
        False,
        True,
    ]
    cost_model.note_load(1000, duration_s=0.2, now=1)
    assert [cost_model.favours_loading(5000, 0.5, now) for now in (10, 12)] == [False, True]


def test_one_small_hit_doesnt_make_the_store_look_slow():
    cost_model = StoreCostModel()
    cost_model.note_load(16, duration_s=0.003, now=0)
    assert cost_model.favours_loading(2000, 0.2, now=1)


class Slow:
    """It has every block, and reads one batch for each time that it is let."""

    def __init__(self):
        self.let = threading.Semaphore(2)

    def get(self, names):
        self.let.acquire()
        return [sealed()] * len(names)


def test_a_load_ends_at_its_deadline_with_what_has_come():
    async def load():
        client = StoreClient(
            StoreSettings("redis://x", kv_store_timeout_s=60), "i", 64, None, events.append
        )
        client.session._store = store
        deadline = asyncio.get_running_loop().time() + 2
        return [block async for block in client.load([HASH] * 1000, deadline)], client.session.is_up

    store, events = Slow(), []
    try:
        assert asyncio.run(load()) == ([BLOCK] * 512, True)
    finally:
        store.let.release()
    assert (events[-1].operation, events[-1].failed) == ("load", True)


class Evicting:
    """It has every block when it is asked, and loses one before they are read."""

    def __init__(self, hashes, lost):
        self.values = {values.name_of(block_hash, 64): sealed(block_hash) for block_hash in hashes}
        self.lost = values.name_of(hashes[lost], 64)

    def touch(self, names):
        return [name in self.values for name in names]

    def get(self, names):
        self.values.pop(self.lost, None)
        return [self.values.get(name) for name in names]


@pytest.mark.parametrize("lost", [0, 100, 256, 599])
def test_a_value_that_vanishes_after_the_look_up_ends_the_hit_and_is_no_failure(lost):
    async def load():
        settings = StoreSettings("redis://x", kv_store_timeout_s=60)
        client = StoreClient(settings, "i", 64, None, events.append)
        client.session._store, deadline = Evicting(hashes, lost), client.deadline(None)
        assert await client.find(hashes, deadline) == len(hashes)
        return [block async for block in client.load(hashes, deadline)], client.session.is_up

    hashes, events = [number.to_bytes(24) for number in range(600)], []
    assert asyncio.run(load()) == ([BLOCK] * lost, True)
    assert not any(event.failed for event in events)


def test_any_failure_to_connect_leaves_the_store_down(caplog):
    async def try_once():
        session = StoreSession(StoreSettings("redis://127.0.0.1:1?socket_connect_timeout=-1"))
        running = asyncio.create_task(session.run())
        await asyncio.wait_for(session.has_tried.wait(), 60)
        assert (session.is_up, running.done()) == (False, False)

    asyncio.run(try_once())
    assert "ValueError" in caplog.text


@pytest.mark.parametrize(
    "url",
    [
        *("127.0.0.1:6379", "vineyard://", "redis://", "http://:secret@host"),
        *("redis://default:/secret@host", "redis://me:77/secret@host", "redis://a..b"),
        *("redis://:secret@host:port", "redis://:secret@", "redis://:secret@host?colour=red"),
    ],
)
def test_a_bad_url_is_refused_without_repeating_its_password(url):
    with pytest.raises(UsageError, match="--kv-store") as refusal:
        checked_url(url)
    assert "secret" not in str(refusal.value)


def test_urls_that_will_do(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert checked_url("vineyard://v.sock") == f"vineyard://{tmp_path}/v.sock"
    url = checked_url("REDISS://me:secret@host:6380/2?password=secret")
    assert describe(url) == "rediss://host:6380/2"
