import asyncio
import gc
import tempfile
import time
import weakref

import msgspec
import pytest
import uvloop

from kvferry.protocol.actions import Send
from kvferry.protocol.control import Call, ShowRequest
from kvferry.protocol.errors import CallError, PeerError
from kvferry.protocol.messages import VERSION, Closed, Hello, Message, Release
from kvferry.protocol.types import MessagePart
from kvferry.rpc.addresses import split_address
from kvferry.rpc.auth import Secret
from kvferry.rpc.control_channel import ControlChannel
from kvferry.rpc.link import Link
from kvferry.rpc.settings import LinkSettings
from kvferry.rpc.transport import Transport

HELLO, FAR = Hello(VERSION, "model", "caller"), Hello(VERSION, "model", "far")
SECRET = Secret(b"ours")


class Listener:
    """A role that writes down what it hears."""

    def __init__(self, hello, timeout_s=5.0, secret=SECRET):
        self.heard = asyncio.Queue()
        self.transport = Transport(hello, self, print, LinkSettings(timeout_s), secret)

    def handle(self, sender, message, now):
        self.heard.put_nowait(message)
        return []


@pytest.fixture
def path():
    with tempfile.TemporaryDirectory() as folder:  # tmp_path may be too long for a socket
        yield f"{folder}/link"


@pytest.mark.parametrize("host", [None, "127.0.0.1"], ids=["unix", "tcp"])
def test_messages_arrive_in_order_between_a_hello_and_a_closed(path, host):
    async def story():
        far, near = Listener(FAR), Listener(HELLO)
        async with far.transport.listen(host or path) as address:
            near.transport.keep([address])
            assert (await near.heard.get()).address == address
            near.transport.perform([Send("far", Release(n)) for n in range(1000)])
            heard = [await far.heard.get() for _ in range(1001)]
            assert heard == [HELLO, *map(Release, range(1000))]
            near.transport.close()
            assert await far.heard.get() == await near.heard.get() == Closed()

    asyncio.run(story())


def test_a_message_that_the_role_trips_on_costs_the_link_and_no_more(path):
    class Faulty(Listener):
        def handle(self, sender, message, now):
            return [1 / 0] if message == Release(1) else []

    async def story():
        far, near = Listener(FAR), Faulty(HELLO)
        async with far.transport.listen(path):
            near.transport.keep([path])
            assert await far.heard.get() == HELLO
            far.transport.perform([Send("caller", Release(1))])
            assert [await far.heard.get() for _ in range(2)] == [Closed(), HELLO]

    asyncio.run(story())


def test_a_link_that_broke_is_freed_without_a_garbage_collection():
    async def story():
        far, near = Listener(FAR), Listener(HELLO)
        async with far.transport.listen("127.0.0.1") as address:
            near.transport.keep([address])
            await near.heard.get(), await far.heard.get()
            link = weakref.ref(far.transport._links["caller"])
            link().reader.set_exception(ConnectionResetError())
            assert await far.heard.get() == Closed()
            assert await far.heard.get() == HELLO
            near.transport.close()
            assert link() is None

    gc.disable()
    try:
        asyncio.run(story())
    finally:
        gc.enable()


def test_a_tls_handshake_that_is_cut_off_is_freed_without_a_garbage_collection():
    async def story():
        async with Listener(FAR).transport.listen("127.0.0.1") as address:
            reader, writer = await asyncio.open_connection(*split_address(address))
            link = Link(reader, writer, 5)
            await SECRET.challenge(link._write_raw, reader.readexactly, is_caller=True)
            writer.write(b"\x16")  # The handshake begins, and goes no further.
            await asyncio.sleep(0.05)
            writer.write_eof()
            assert await reader.read() == b""
            link.close()
            await asyncio.sleep(0)
        return [one for one in gc.get_objects() if type(one) is Link and one is not link]

    gc.collect()
    gc.disable()
    try:
        assert uvloop.run(story()) == []
    finally:
        gc.enable()


def test_a_silent_peer_loses_its_link(path):
    async def story():
        far = Listener(FAR, timeout_s=0.5)
        async with far.transport.listen(path):
            silent = Link(*await asyncio.open_unix_connection(path), 5)
            await silent.open(HELLO, SECRET, is_caller=True)
            assert [await far.heard.get() for _ in range(2)] == [HELLO, Closed()]

    asyncio.run(story())


def test_a_peer_that_is_replaced_at_its_address_is_a_new_peer_before_any_heartbeat(path):
    async def story():
        old, new = Listener(FAR, 999), Listener(Hello(VERSION, "model", "heir"), 999)
        near = Listener(HELLO, 999)
        async with old.transport.listen(path):
            near.transport.keep([path])
            assert ((await near.heard.get()).name, await old.heard.get()) == ("far", HELLO)
        async with new.transport.listen(path), asyncio.timeout(60):
            old.transport._links["caller"].close()  # as its death would
            assert await near.heard.get() == Closed()
            assert (await near.heard.get()).name == "heir"
            near.transport.perform([Send("far", Release(1)), Send("heir", Release(2))])
            assert [await new.heard.get() for _ in range(2)] == [HELLO, Release(2)]

    asyncio.run(story())


def test_heartbeats_dont_wait_behind_a_burst_of_messages(path):
    """Each message is quickly dealt with, but all of them take twice the timeout."""
    burst = list(map(Release, range(200)))

    class Busy(Listener):
        def handle(self, sender, message, now):
            time.sleep(0.01)
            super().handle(sender, message, now)
            return [Send(sender, message)] if message == burst[-1] else []

    async def send():
        near = Listener(HELLO, timeout_s=1)
        near.transport.keep([path])
        await near.heard.get()
        near.transport.perform([Send("far", message) for message in burst])
        return await near.heard.get()

    async def story():
        async with Busy(FAR, timeout_s=1).transport.listen(path):
            assert await asyncio.to_thread(asyncio.run, send()) == burst[-1]

    asyncio.run(story())


def test_other_work_goes_on_during_a_burst_of_messages(path):
    burst, handled, seen = list(map(Release, range(20))), [], set()

    class Busy(Listener):
        def handle(self, sender, message, now):
            time.sleep(0.01)
            handled.append(message)
            return []

    async def story():
        async with Busy(FAR).transport.listen(path):
            near = Listener(HELLO)
            near.transport.keep([path])
            await near.heard.get()
            near.transport.perform([Send("far", message) for message in burst])
            while burst[-1] not in handled:
                seen.add(len(handled))
                await asyncio.sleep(0)

    asyncio.run(story())
    assert len(seen) >= len(burst) - 1


@pytest.mark.parametrize(
    ("hello", "secret", "named"),
    [
        (Hello(VERSION + 1, "model", "far"), SECRET, "far .*version"),
        (Hello(VERSION, "x", "far"), SECRET, "far .*fingerprint"),
        (FAR, Secret(b"theirs"), "secret"),
    ],
)
def test_a_peer_from_another_cluster_is_refused_by_name(path, hello, secret, named):
    async def story():
        far = Listener(hello, secret=secret)
        async with far.transport.listen(path):
            with pytest.raises(PeerError, match=named):
                await Listener(HELLO).transport.dial(path)
        assert far.heard.empty()

    asyncio.run(story())


def test_a_caller_without_the_secret_learns_nothing(path):
    async def story():
        async with Listener(FAR).transport.listen(path):
            reader, writer = await asyncio.open_unix_connection(path)
            writer.write(b"?" * 48)
            assert (await reader.read())[16:] == bytes(32)

    asyncio.run(story())


def test_a_call_gets_its_answer_its_refusal_or_word_that_the_link_is_down(path):
    async def story():
        linked = asyncio.Event()

        async def answer(peer, call):
            if call.id == "refused":
                raise CallError(409, "No.")
            if call.id == "unanswered":
                near.transport.close()
                await asyncio.Event().wait()
            return [peer, call.id]

        far = ControlChannel(FAR, answer, print, LinkSettings(), SECRET)
        near = ControlChannel(HELLO, answer, lambda *_: linked.set(), LinkSettings(), SECRET)
        async with far.transport.listen(path):
            near.transport.keep([path])
            await linked.wait()
            assert await near.call("far", ShowRequest("a")) == ["caller", "a"]
            for id, status in (("refused", 409), ("unanswered", 503), ("a", 503)):
                with pytest.raises(CallError) as caught:
                    await near.call("far", ShowRequest(id))
                assert caught.value.fields[0] == status

    asyncio.run(story())


def test_a_peer_with_two_addresses_gets_one_link_that_lasts():
    async def story():
        far, near = Listener(FAR), Listener(HELLO)
        async with (
            far.transport.listen("127.0.0.1") as one,
            far.transport.listen("127.0.0.2") as two,
        ):
            near.transport.keep([one, two])
            await near.heard.get()
            for number in range(20):
                near.transport.perform([Send("far", Release(number))])
                await asyncio.sleep(0.01)
            assert [await far.heard.get() for _ in range(21)] == [HELLO, *map(Release, range(20))]
            assert near.heard.empty()

    asyncio.run(asyncio.wait_for(story(), 60))


def test_a_link_outlasts_its_address_but_isnt_made_again(path):
    async def story():
        far, near = Listener(FAR), Listener(HELLO)
        async with far.transport.listen(path):
            near.transport.keep([path])
            await near.heard.get()
            near.transport.keep([])
            near.transport.perform([Send("far", Release(1))])
            assert [await far.heard.get() for _ in range(2)] == [HELLO, Release(1)]
            far.transport.disconnect("caller")
            await asyncio.wait(near.transport._dials.values())
            assert (await far.heard.get(), far.heard.empty()) == (Closed(), True)

    asyncio.run(asyncio.wait_for(story(), 60))


@pytest.mark.parametrize("base", [Message, Call, MessagePart])
def test_every_message_ignores_fields_that_a_later_release_adds(base):
    for kind in base.__subclasses__():
        assert kind.__struct_config__.array_like
        assert not kind.__struct_config__.forbid_unknown_fields
    later = msgspec.msgpack.encode(["Release", 7, {"new": "field"}])
    assert msgspec.msgpack.decode(later, type=Release) == Release(7)
