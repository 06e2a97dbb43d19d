"""The gloo and nccl backends: each pair makes a torch.distributed group of two for itself."""

import asyncio
import os
import time
import warnings
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed

from kvferry.kv.transfer.backend import on_a_thread
from kvferry.kv.transfer.paired import PairedBackend
from kvferry.kv.transfer.peer_socket import PeerSocket

T = TypeVar("T")

dist: Any = torch.distributed

_SOURCE, _READER = 0, 1

warnings.filterwarnings("ignore", "The given buffer is not writable")  # Those are only sent.


class KeyStore(dist.Store):  # type: ignore[misc]
    """A group's rendezvous, over any means to share a value and to wait for one."""

    def __init__(self, share: Callable[[str, bytes], None], read: Callable[[str], bytes]) -> None:
        super().__init__()
        self._share = share
        self._read = read
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        self._values[key] = value
        self._share(key, value)

    def get(self, key: str) -> bytes:
        if key not in self._values:
            self._values[key] = self._read(key)
        return self._values[key]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)


def gloo_group(store: Any, rank: int, size: int, host: str, timeout: timedelta) -> Any:
    """Makes a group that listens only on `host`, and is outside torch's global state."""
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname=host)]
    options._timeout, options._threads = timeout, 1
    return dist.ProcessGroupGloo(store, rank, size, options)


class Gloo(PairedBackend[Any]):
    batch_mb = 16

    def _make_group(self, store: Any, rank: int, timeout: timedelta) -> Any:
        return gloo_group(store, rank, 2, self.context.host, timeout)

    def _on_own_stream(self) -> AbstractContextManager[object]:
        return nullcontext()

    def _tensor(self, block: Any) -> torch.Tensor:
        return block if torch.is_tensor(block) else torch.frombuffer(block, dtype=torch.uint8)

    async def _pair(self, connection: PeerSocket, *, is_reader: bool) -> Any:
        limit_s = self.context.settings.transfer_timeout_s + self.pairing_s
        store, rank = _pair_store(connection, limit_s), _READER if is_reader else _SOURCE
        try:
            group = await on_a_thread(self._make_group, store, rank, timedelta(seconds=limit_s))
        except RuntimeError as error:
            raise ConnectionError(str(error)) from None
        connection.resources.callback(self._end_group, group, store)
        return group

    def _end_group(self, group: Any, store: Any) -> None:
        """The group holds only the C++ half of its store, so the rest is kept until now."""
        group.abort()

    async def _send(self, connection: PeerSocket, pair: Any, blocks: list[memoryview]) -> None:
        await on_a_thread(self._exchange, pair.send, _READER, blocks)

    async def _receive(self, connection: PeerSocket, pair: Any, into: list[memoryview]) -> None:
        await on_a_thread(self._exchange, pair.recv, _SOURCE, into)

    def _exchange(self, post: Any, peer: int, blocks: list[memoryview]) -> None:
        """A wait that runs out closes the group's sockets, so nothing arrives after it."""
        deadline = time.monotonic() + self.context.settings.transfer_timeout_s
        try:
            with self._on_own_stream():
                tensors = [self._tensor(block) for block in blocks]
                for work in [post([tensor], peer, tag) for tag, tensor in enumerate(tensors)]:
                    work.wait(timedelta(seconds=max(0.001, deadline - time.monotonic())))
        except RuntimeError as error:
            raise ConnectionError(str(error)) from None


class Nccl(Gloo):
    takes_tensors = True
    window = 1  # Each batch under way takes a communicator, and GPU memory for it.
    pairing_s = 30.0

    def _make_group(self, store: Any, rank: int, timeout: timedelta) -> Any:
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")  # or a lost peer ends us
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = timeout
        group = dist.ProcessGroupNCCL(store, rank, 2, options)
        # NCCL connects at the first message, which takes longer than a batch may.
        first = torch.zeros(1, dtype=torch.uint8, device=self.context.device)
        (group.recv if rank == _READER else group.send)([first], 1 - rank, 0).wait(timeout)
        return group

    def _on_own_stream(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(torch.cuda.Stream(self.context.device))

    def _tensor(self, block: Any) -> torch.Tensor:
        """A swapped block lies in host memory, so it is moved to the GPU first."""
        return super()._tensor(block).to(self.context.device)


def _pair_store(connection: PeerSocket, limit_s: float) -> KeyStore:
    """The rendezvous, over the pair's connection. Each key that one end sets, the other reads."""
    loop, values = asyncio.get_running_loop(), dict[str, bytes]()

    def run(work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(asyncio.wait_for(work, limit_s), loop).result()

    def read(key: str) -> bytes:
        while key not in values:
            values.update([run(connection.receive_value(tuple[str, bytes]))])
        return values[key]

    return KeyStore(lambda key, value: run(connection.send_value((key, value))), read)
