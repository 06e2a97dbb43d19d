"""`python relay.py PORT SOCKET` serves a Unix socket on a port of loopback."""

import asyncio
import sys
from contextlib import closing, suppress

port, path = sys.argv[1:]


async def copy(reader, writer):
    with closing(writer), suppress(ConnectionError):
        while data := await reader.read(1 << 16):
            writer.write(data)


async def relay(reader, writer):
    their_reader, their_writer = await asyncio.open_unix_connection(path)
    await asyncio.gather(copy(reader, their_writer), copy(their_reader, writer))


async def main():
    await (await asyncio.start_server(relay, "127.0.0.1", int(port))).serve_forever()


asyncio.run(main())
