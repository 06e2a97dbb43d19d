import asyncio
import tempfile

import pytest

from kvferry.links.link import Link
from kvferry.links.settings import LinkSettings
from kvferry.links.switchboard import Switchboard
from kvferry.protocol.errors import PeerError
from kvferry.protocol.messages import VERSION, Closed, Hello, Release
from kvferry.protocol.roles import Send

HELLO = Hello(VERSION, "model", "caller")


class Listener:
    """A role that writes down what it hears."""

    def __init__(self, hello, timeout_s=5.0):
        self.heard = asyncio.Queue()
        self.board = Switchboard(hello, self, print, LinkSettings(timeout_s))

    def handle(self, sender, message, now):
        self.heard.put_nowait(message)
        return []


@pytest.fixture
def path():
    with tempfile.TemporaryDirectory() as folder:  # tmp_path may be too long for a socket
        yield f"{folder}/link"


def test_messages_arrive_in_order_between_a_hello_and_a_closed(path):
    async def story():
        far, near = Listener(Hello(VERSION, "model", "far")), Listener(HELLO)
        await far.board.listen(path)
        dial = asyncio.create_task(near.board.dial(path))
        await near.heard.get()
        near.board.perform([Send("far", Release(n)) for n in range(1000)])
        assert [await far.heard.get() for _ in range(1001)] == [HELLO, *map(Release, range(1000))]
        dial.cancel()
        assert await far.heard.get() == Closed()

    asyncio.run(story())


def test_a_silent_peer_loses_its_link(path):
    async def story():
        far = Listener(Hello(VERSION, "model", "far"), timeout_s=0.5)
        await far.board.listen(path)
        silent = Link(*await asyncio.open_unix_connection(path), 5)
        await silent.open(HELLO)
        assert [await far.heard.get() for _ in range(2)] == [HELLO, Closed()]

    asyncio.run(story())


@pytest.mark.parametrize(
    ("hello", "named"),
    [(Hello(VERSION + 1, "model", "far"), "version"), (Hello(VERSION, "x", "far"), "fingerprint")],
)
def test_a_peer_from_another_cluster_is_refused_by_name(path, hello, named):
    async def story():
        far = Listener(hello)
        await far.board.listen(path)
        with pytest.raises(PeerError, match=f"far .*{named}"):
            await Listener(HELLO).board.dial(path)
        assert far.heard.empty()

    asyncio.run(story())
