"""The parts of the KV store that need no server."""

import asyncio

import pytest

from kvferry.leases.economy import Economy
from kvferry.protocol.errors import UsageError
from kvferry.protocol.events import StoreWriteDropped
from kvferry.stores import values
from kvferry.stores.choose import checked_url, describe
from kvferry.stores.settings import StoreSettings
from kvferry.stores.shelf import Shelf

KEY, BLOCK = b"k" * 24, memoryview(bytes(range(64)))


def sealed():
    values.seal(KEY, value := values.copy_out(KEY, BLOCK))
    return value


def test_a_value_opens_only_whole_and_under_its_own_key():
    value = sealed()
    assert values.unseal(KEY, value, 64) == BLOCK
    assert values.size_of(values.name_of(KEY, 64)) == len(value)
    assert values.unseal(b"j" * 24, value, 64) is None
    assert values.unseal(KEY, value, 32) is None
    for index in range(len(value)):
        assert values.unseal(KEY, value[:index], 64) is None
        value[index] ^= 1
        assert values.unseal(KEY, value, 64) is None
        value[index] ^= 1


def test_a_value_of_another_version_is_a_miss(monkeypatch):
    value, name = sealed(), values.name_of(KEY, 64)
    monkeypatch.setattr(values, "_VERSION", 2)
    assert values.unseal(KEY, value, 64) is None
    assert values.name_of(KEY, 64) != name


def test_a_full_write_queue_drops_and_counts():
    async def overfill():
        shelf = Shelf(StoreSettings("redis://x", kv_store_queue=2), "i", 64, None, events.append)
        for count in range(1, 5):
            shelf.keep([KEY] * count)

    events = []
    asyncio.run(overfill())
    assert events == [StoreWriteDropped("i", 3), StoreWriteDropped("i", 4)]


def test_the_store_is_skipped_while_computing_is_faster_and_then_tried_again():
    economy = Economy()
    assert economy.favours_loading(16, now=0)
    economy.note_prefill(1000, duration_s=0.1)
    economy.note_load(0, duration_s=0.005, now=0)
    assert [economy.favours_loading(tokens, now=1) for tokens in (32, 64)] == [False, True]
    economy.note_load(1000, duration_s=0.2, now=1)
    assert [economy.favours_loading(5000, now) for now in (10, 12)] == [False, True]


@pytest.mark.parametrize(
    "url",
    [
        *("127.0.0.1:6379", "vineyard://", "redis://", "http://:secret@host"),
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
