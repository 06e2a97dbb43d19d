"""Blocks through shared memory: the reader copies them out of the lender's pool, once.

A block that lies elsewhere, such as on a GPU or in vLLM, passes through a buffer of the pair's.
"""

import os
import secrets
import socket
from pathlib import Path

from kvferry.transfer import shared
from kvferry.transfer.backend import Site, on_a_thread
from kvferry.transfer.connection import Connection
from kvferry.transfer.paired import PairedBackend

Place = tuple[int, int]
"""Which of the pair's files, and the offset in it. The first file is the buffer."""

_MOST_FILES = 16


class Shm(PairedBackend[list[int]]):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._regions = shared.regions[: _MOST_FILES - 1]
        # A socket with an abstract name leaves no file, and is seen in one network namespace.
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        self._machine = f"{boot}.{Path('/proc/self/ns/net').stat().st_ino}/"

    def reaches(self, address: str) -> bool:
        return address.startswith(self._machine)

    def _bind(self) -> tuple[socket.socket, str]:
        address = f"{self._machine}kvferry-{secrets.token_hex(8)}"
        family, name = self._target(address)
        listener = socket.socket(family)
        listener.bind(name)
        listener.listen()
        return listener, address

    def _target(self, address: str) -> tuple[socket.AddressFamily, str]:
        return socket.AF_UNIX, "\0" + address.removeprefix(self._machine)

    async def _pair(self, connection: Connection, *, is_reader: bool) -> list[int]:
        if is_reader:
            return await connection.receive_files(_MOST_FILES)
        connection.belongings.callback(os.close, buffer := os.memfd_create("kvferry-buffer"))
        await connection.send_files(files := [buffer, *(region.file for region in self._regions)])
        return files

    async def _give(
        self, connection: Connection, pair: list[int], blocks: list[memoryview]
    ) -> None:
        size = self.site.block_bytes
        places = [self._place(block) or (0, index * size) for index, block in enumerate(blocks)]
        for block, (file, offset) in zip(blocks, places, strict=True):
            if not file:
                os.pwrite(pair[file], block, offset)
        await connection.send_value(places)
        await connection.receive(1)

    async def _take(self, connection: Connection, pair: list[int], into: list[memoryview]) -> None:
        places = await connection.receive_value(list[Place])
        await on_a_thread(_copy, pair, places, into)
        await connection.send(b"!")

    def _place(self, block: memoryview) -> Place | None:
        address = shared.address_of(block)
        for file, region in enumerate(self._regions, 1):
            if 0 <= (offset := address - region.start) < region.size:
                return file, offset
        return None


def _copy(files: list[int], places: list[Place], into: list[memoryview]) -> None:
    # Reading is as fast as a mapping, which would first have to fault every page in.
    for (file, offset), block in zip(places, into, strict=True):
        if os.preadv(files[file], [block], offset) != len(block):
            raise ConnectionError("the peer lent less than a block")
