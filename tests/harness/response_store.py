"""What every response store promises. A subclass gives `open_with`, which takes its settings."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from kvferry.gateway.response_store.backend import NewResponse, StoreFullError, Turn
from tests.harness.server import wait_for

AT_ONCE = 0.001


def new(id, parent="", size=1):
    return NewResponse(id, "owner", "model", parent, id.encode() * size, b"begun", b"job")


def complete(store, id, parent="", size=1):
    assert store.create(new(id, parent, size))
    assert store.finish(id, 1, b"ended", b"out", b"")


class ResponseStoreContract:
    def test_only_its_owner_reaches_a_response(self, open_with):
        complete(store := open_with(), "a")
        for other in ("", "other"):
            assert store.get("a", other) is store.conversation("a", other) is None
            assert store.read_log("a", other, 0, 9) is None
            assert not store.delete("a", other)
        assert store.get("a", "owner") == (1, False, 0, b"ended")
        assert store.delete("a", "owner")
        assert store.get("a", "owner") is None

    def test_a_takeover_fences_every_write_of_the_last_holder(self, open_with):
        old, store = open_with(response_lease_s=AT_ONCE), open_with()
        old.create(new("a"))
        assert old.append("a", 1, 0, b"first")
        assert wait_for(lambda: store.claim(["model"])) == (
            "a",
            2,
            "owner",
            "model",
            1,
            b"begun",
            b"job",
        )
        assert not old.append("a", 1, 1, b"stale")
        assert not old.finish("a", 1, b"stale", b"", b"")
        assert old.renew({"a": 1}) == ["a"]
        old.release("a", 1)
        assert store.claim(["model"]) is None
        assert store.renew({"a": 2}) == []
        assert store.append("a", 2, 1, b"second")
        assert store.append("a", 2, 1, b"second")
        assert store.finish("a", 2, b"ended", b"out", b"last")
        assert not store.append("a", 2, 3, b"late")
        assert store.read_log("a", "owner", 0, 9) == ([b"first", b"second", b"last"], False)
        assert store.read_log("a", "owner", 1, 1).entries == [b"second"]

    def test_one_of_many_gateways_gets_a_response_that_is_handed_over(self, open_with):
        stores = [open_with() for _ in range(8)]
        stores[0].create(new("a"))
        stores[0].release("a", 1)
        assert stores[0].renew({"a": 1}) == ["a"]
        assert stores[0].claim(["another model"]) is None
        with ThreadPoolExecutor(8) as threads:
            (claim,) = filter(None, threads.map(lambda store: store.claim(["model"]), stores))
        assert claim.crashes == 0

    def test_crashes_are_counted_until_the_log_grows(self, open_with):
        (store := open_with(response_lease_s=AT_ONCE)).create(new("a"))
        claims = [wait_for(lambda: store.claim(["model"])) for _ in range(3)]
        assert [claim.crashes for claim in claims] == [1, 2, 3]
        store.append("a", claims[-1].epoch, 0, b"token")
        assert wait_for(lambda: store.claim(["another model", "a third"])).crashes == 1

    def test_the_oldest_is_evicted_but_never_one_that_runs(self, open_with):
        store = open_with(response_store_bytes=35_000)
        store.create(new("r", size=10_000))
        for id in "abc":
            complete(store, id, size=10_000)
        assert [id for id in "rabc" if store.get(id, "owner")] == ["r", "b", "c"]
        for id in "st":
            store.create(new(id, size=10_000))
        with pytest.raises(StoreFullError):
            store.create(new("u", size=10_000))
        with pytest.raises(StoreFullError):
            store.append("r", 1, 0, b"x" * 10_000)
        assert [id for id in "rstu" if store.get(id, "owner")] == ["r", "s", "t"]
        assert store.finish("r", 1, b"failed" * 2000, b"", b"")

    def test_a_conversation_is_stored_once_and_outlives_its_earlier_responses(self, open_with):
        store, ids = open_with(response_store_bytes=60_000), "abcde"
        for parent, id in zip(["", *ids], ids, strict=False):
            complete(store, id, parent, size=10_000)
        assert all(store.delete(id, "owner") for id in ids[:-1])
        assert store.conversation("d", "owner") is None
        assert store.conversation("e", "owner") == [Turn(i.encode() * 10_000, b"out") for i in ids]
        store.delete("e", "owner")
        assert not store.create(new("f", "a"))
        assert store.create(new("g", size=59_000))

    def test_a_response_expires_only_once_it_has_ended(self, open_with):
        store = open_with(response_ttl_s=AT_ONCE)
        store.create(new("r"))
        complete(store, "a")
        wait_for(lambda: not store.get("a", "owner"))
        store.expire()
        assert not store.create(new("b", "a"))
        assert store.get("r", "owner").is_running
