"""The shm backend: the reader copies blocks straight out of the source's pool, in shared memory.

A block that lies elsewhere, such as on a GPU or in vLLM, passes through the pair's own buffer.
"""

import mmap
import os
import secrets
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from kvferry.kv.blocks import copy_blocks
from kvferry.kv.transfer import shared_memory
from kvferry.kv.transfer.backend import TransferContext
from kvferry.kv.transfer.paired import PairedBackend
from kvferry.kv.transfer.peer_socket import PeerSocket

Place = tuple[int, int]
"""Which of the pair's files, and the offset in it. The first file is the buffer."""

_MOST_FILES = 16
_PIECE_BYTES = 256 << 10
"""On AMD CPUs, glibc uses its fastest instruction only for a copy that is smaller than L2."""
_CACHE_LINE = 64

_second_core = ThreadPoolExecutor(1, "shm")


class Shm(PairedBackend[list[np.ndarray]]):
    batch_mb = 16

    def __init__(self, context: TransferContext) -> None:
        super().__init__(context)
        self._regions = shared_memory.regions[: _MOST_FILES - 1]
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

    async def _pair(self, connection: PeerSocket, *, is_reader: bool) -> list[np.ndarray]:
        if is_reader:
            return list(
                map(shared_memory.map_read_only, await connection.receive_files(_MOST_FILES))
            )
        connection.resources.callback(os.close, buffer := os.memfd_create("kvferry-buffer"))
        os.ftruncate(buffer, self.batch_bytes)
        await connection.send_files([buffer, *(region.file for region in self._regions)])
        return [np.frombuffer(mmap.mmap(buffer, self.batch_bytes), np.uint8)]

    async def _send(
        self, connection: PeerSocket, pair: list[np.ndarray], blocks: list[memoryview]
    ) -> None:
        size = self.context.block_bytes
        places = [self._place(block) or (0, index * size) for index, block in enumerate(blocks)]
        for block, (file, offset) in zip(blocks, places, strict=True):
            if not file:
                pair[0][offset : offset + size] = block
        await connection.send_value(places)
        await connection.receive(1)

    async def _receive(
        self, connection: PeerSocket, pair: list[np.ndarray], into: list[memoryview]
    ) -> None:
        places = await connection.receive_value(list[Place])
        sources = [self._in_pieces(pair[file], offset) for file, offset in places]
        work = zip(sources, [self._in_pieces(block, 0) for block in into], strict=True)
        # One core can't use all of the memory's bandwidth. Each takes the next block that is left.
        second = _second_core.submit(copy_blocks, work) if len(into) > 1 else None
        copy_blocks(work)
        if second and not second.cancel():
            second.result()
        await connection.send(b"!")

    def _in_pieces(self, memory: np.ndarray | memoryview, offset: int) -> np.ndarray:
        """A block as rows. They overlap a little, or NumPy would join them into one copy."""
        size = self.context.block_bytes
        rows = -(-size // _PIECE_BYTES)
        stride = (size - 1) // rows // _CACHE_LINE * _CACHE_LINE
        return np.ndarray((rows, size - (rows - 1) * stride), np.uint8, memory, offset, (stride, 1))

    def _place(self, block: memoryview) -> Place | None:
        address = shared_memory.address_of(block)
        for file, region in enumerate(self._regions, 1):
            if 0 <= (offset := address - region.start) < region.size:
                return file, offset
        return None
