"""What one client can take of a gateway's time and memory."""

import asyncio
import socket
from contextlib import asynccontextmanager, suppress
from unittest.mock import Mock

import jinja2
import pytest

from kvferry.gateway.api.llumnix import GenerateAdapter, GenerateBody
from kvferry.gateway.api.reply_writer import ReplyWriter
from kvferry.gateway.chat.deadline import OverdueError, deadline
from kvferry.gateway.http.connection import HttpConnection
from kvferry.gateway.http.errors import ApiError
from kvferry.gateway.http.server import HttpServer
from kvferry.gateway.memory_limiter import MemoryLimiter
from kvferry.gateway.settings import GatewaySettings

MIB = 1 << 20


@pytest.mark.parametrize(
    "step",
    [
        "{{ missing is sequence }}",  # Jinja catches any Exception in this test.
        "{{ items | select | first }}",  # Python ignores what a generator raises as it is dropped.
        "text",  # This calls no function.
    ],
)
def test_a_template_is_stopped_whichever_call_the_deadline_falls_on(step):
    template = jinja2.Template("{% for _ in range(5000) %}" + step + "{% endfor %}")

    def render_after(calls):
        with deadline(60, is_cancelled=lambda: True):
            for _ in range(calls):
                (lambda: None)()
            template.render(items=[1, 2])

    for calls in range(40):
        with pytest.raises(OverdueError):
            render_after(calls)


@asynccontextmanager
async def serving(app):
    """Gives a function that connects a client and sends bytes."""
    server, clients = HttpServer(app, GatewaySettings()), []
    server.config.load()
    server.listen(listener := socket.create_server(("127.0.0.1", 0)))

    async def connect(data):
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        clients.append(writer)
        writer.write(data)
        return reader

    try:
        async with asyncio.timeout(60):
            yield connect
    finally:
        server.leave_port()
        for client in clients:
            client.transport.abort()
        while server.server_state.connections:  # noqa: ASYNC110
            await asyncio.sleep(0.01)


@pytest.mark.parametrize("chunk_bytes", [1000, 4 * MIB])
def test_a_refused_body_is_discarded_with_pauses_however_it_is_cut_up(chunk_bytes, monkeypatch):
    reads, receive = [], HttpConnection.data_received

    def note_read(connection, data):
        receive(connection, data)
        reads.append((len(data), connection.flow.read_paused))

    async def refuse_two():
        chunk = b"%x\r\n%b\r\n" % (chunk_bytes, b" " * chunk_bytes)
        async with serving(ApiError(413, "Too long.").response("/")) as connect:
            head = b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
            body = chunk * (4 * MIB // chunk_bytes) + b"0\r\n\r\n"
            reader = await connect(head + body + b"GET / HTTP/1.1\r\nConnection: close\r\n\r\n")
            assert (await reader.read()).count(b"HTTP/1.1 413") == 2

    monkeypatch.setattr(HttpConnection, "data_received", note_read)
    asyncio.run(refuse_two())
    assert sum(size for size, is_paused in reads if is_paused) > 3 * MIB


def echoing(memory, size):
    """Each request is finished at once, with a reply of this size."""

    async def app(scope, receive, send):
        generation = Mock(held_bytes=size, output_bytes=0, failure=None, early_failure=None)
        generation.start = asyncio.get_running_loop().call_soon
        generation.read, generation.processors = list, [Mock()]
        adapter = GenerateAdapter(GenerateBody(prompt="a" * size), Mock())
        try:
            await ReplyWriter(generation, adapter, memory, 5)(scope, receive, send)
        except ApiError as error:
            await error.response("/")(scope, receive, send)

    return app


async def status_of(reader):
    return int((await reader.readline()).split()[1])


GET = b"GET / HTTP/1.1\r\nConnection: close\r\n\r\n"


def test_finished_replies_count_against_the_memory_limit_until_they_are_read():
    async def crowd():
        async with serving(echoing(MemoryLimiter(32 * MIB), 10 * MIB)) as connect:
            readers, statuses = [], []
            for _ in range(3):
                readers.append(await connect(GET))
                statuses.append(await status_of(readers[-1]))
            assert statuses == [200, 200, 503]
            assert len(await readers[0].read()) > 10 * MIB
            while await status_of(await connect(GET)) != 200:  # noqa: ASYNC110
                await asyncio.sleep(0.1)

    asyncio.run(crowd())


def test_an_unread_reply_over_the_limit_loses_its_connection():
    async def read_late():
        async with serving(echoing(MemoryLimiter(MIB), 10 * MIB)) as connect:
            reader = await connect(GET)
            assert await status_of(reader) == 200
            while await status_of(await connect(GET)) != 200:  # noqa: ASYNC110
                await asyncio.sleep(0.1)
            with suppress(ConnectionResetError):
                assert len(await reader.read()) < 10 * MIB

    asyncio.run(read_late())
