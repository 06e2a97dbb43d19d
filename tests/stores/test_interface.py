"""What every store does, on its real server."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
import redis

from kvferry.kv.store.backend import RefusedError, StoreError
from tests.stores.servers import Redis


def values(letters, size=100):
    return {f"kvferry:1:{letter}:{size}": letter[0].encode() * size for letter in letters}


def held(client, letters, size=100):
    found = client.get(list(values(letters, size)))
    return "".join(letter for letter, value in zip(letters, found, strict=True) if value)


def test_the_least_recently_used_make_way_and_a_chain_goes_from_its_end(store):
    with closing(store.start().connect(400)) as one, closing(store.connect(400)) as other:
        one.put(values("ab"))
        one.put(values("cd"))
        assert other.touch(list(values("abz"))) == [True, True, False]
        assert other.get(list(values("az"))) == [b"a" * 100, None]
        one.put(values("e"))
        assert held(other, "abcde") == "abce"
        other.put(values("fg"))
        assert held(other, "abcdefg") == "aefg"
        other.delete(list(values("a")))
        one.put(values("h", size=401))
        assert (held(other, "a"), held(other, "h", 401)) == ("", "")


def test_writers_that_race_keep_to_the_limit(store):
    names = [str(number) for number in range(60)]

    def write(_):
        with closing(store.connect(1000)) as client:
            for name in names:
                client.put(values([name]))

    store.start()
    list(ThreadPoolExecutor(2).map(write, range(2)))
    with closing(store.connect()) as client:
        assert sum(client.touch(list(values(names)))) == 10


def test_a_value_that_is_evicted_before_it_is_written_isnt_left_in_redis(tmp_path, monkeypatch):
    with (
        Redis(tmp_path) as store,
        closing(store.start().connect(200)) as slow,
        closing(store.connect(200)) as other,
    ):
        write = redis.Redis.mset

        def write_late(client, mapping):
            monkeypatch.undo()
            other.put(values("bc"))
            write(client, mapping)

        monkeypatch.setattr(redis.Redis, "mset", write_late)
        slow.put(values("a"))
        assert held(other, "abc") == "bc"


def test_a_server_with_less_room_than_the_limit_says_so_and_takes_later_writes(store):
    size, outcomes = 500_000, ""
    with closing(store.start(megabytes=6).connect()) as client:
        for letter in "abcdefghijklmnopqrstuvwxyz":
            outcomes += "-"
            with suppress(RefusedError):
                client.put(values(letter, size))
                outcomes = outcomes[:-1] + held(client, letter, size)
            client.touch(list(values(letter, size)))
    assert "-" in outcomes
    assert outcomes.partition("-")[2].strip("-")


def test_a_dead_server_is_an_error(store):
    with closing(store.start().connect()) as client:
        store.kill()
        with pytest.raises(StoreError):
            client.touch(list(values("a")))
    with pytest.raises(StoreError):
        store.connect()


def test_spoilt_accounts_are_made_anew(store, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with closing(store.start().connect(300)) as client:
        client.put(values("ab"))
    for index in tmp_path.glob("**/*.db"):
        index.write_text("junk" * 999)
    if store.url.startswith("redis"):
        redis.from_url(store.url).set("kvferry:bytes", "junk")
    with closing(store.connect(300)) as client:
        client.put(values("cd"))
        assert held(client, "abcd") in ("acd", "bcd")
