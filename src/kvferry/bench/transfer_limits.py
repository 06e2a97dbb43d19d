"""What each backend's own library can do: one unbroken range of bytes, from pool to pool.

The source's process runs `offer`, and the reader's `copier`, with the address that `offer` gave.
"""

import socket
import struct
import tempfile
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import timedelta
from typing import Any

import numpy as np

from kvferry.rpc.addresses import LOOPBACK, join_address

Copy = Callable[[int, int], Awaitable[None]]
"""Copies the bytes from a start to an end, to the same place in the reader's pool."""

_RANGE = struct.Struct("QQ")
_GRPC_MESSAGE_BYTES = 1 << 20


class Limit:
    name = "memcpy"

    def __init__(self, pool: np.ndarray) -> None:
        self.pool = pool

    async def offer(self) -> Any:
        return None

    async def copier(self, address: Any) -> Copy:
        source = np.ones_like(self.pool)

        async def copy(start: int, end: int) -> None:
            self.pool[start:end] = source[start:end]

        return copy


class RawSocket(Limit):
    name = "a raw socket"

    async def offer(self) -> Any:
        listener, rendezvous = socket.create_server((LOOPBACK, 0)), tempfile.mktemp()

        def serve() -> None:
            with listener, listener.accept()[0] as sock:
                send = self._sender(sock, rendezvous)
                while request := sock.recv(_RANGE.size, socket.MSG_WAITALL):
                    send(self.pool[slice(*_RANGE.unpack(request))])

        threading.Thread(target=serve, daemon=True).start()
        return listener.getsockname()[1], rendezvous

    async def copier(self, address: Any) -> Copy:
        port, rendezvous = address
        sock = socket.create_connection((LOOPBACK, port))
        receive = self._receiver(sock, rendezvous)

        async def copy(start: int, end: int) -> None:
            sock.sendall(_RANGE.pack(start, end))
            receive(self.pool[start:end])

        return copy

    def _sender(self, sock: socket.socket, rendezvous: str) -> Callable[[Any], object]:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return sock.sendall

    def _receiver(self, sock: socket.socket, rendezvous: str) -> Callable[[Any], object]:
        return lambda part: sock.recv_into(part, len(part), socket.MSG_WAITALL)


class OneTensor(RawSocket):
    name = "gloo, one tensor"

    def _sender(self, sock: socket.socket, rendezvous: str) -> Callable[[Any], object]:
        return self._join_group(rendezvous, 0)

    def _receiver(self, sock: socket.socket, rendezvous: str) -> Callable[[Any], object]:
        return self._join_group(rendezvous, 1)

    def _join_group(self, rendezvous: str, rank: int) -> Callable[[Any], object]:
        import torch

        from kvferry.kv.transfer.collective import dist, gloo_group

        group = gloo_group(dist.FileStore(rendezvous, 2), rank, 2, LOOPBACK, timedelta(minutes=1))
        post = group.recv if rank else group.send
        return lambda part: post([torch.from_numpy(part)], 1 - rank, 0).wait()


class GrpcStream(Limit):
    name = "a gRPC stream"

    async def offer(self) -> Any:
        import grpc

        async def serve(request: bytes, context: Any) -> AsyncIterator[bytes]:
            start, end = _RANGE.unpack(request)
            for at in range(start, end, _GRPC_MESSAGE_BYTES):
                yield self.pool[at : min(end, at + _GRPC_MESSAGE_BYTES)].tobytes()

        methods = {"Read": grpc.unary_stream_rpc_method_handler(serve)}
        self._server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler("B", methods)]
        )
        port = self._server.add_insecure_port(join_address(LOOPBACK, 0))
        await self._server.start()
        return port

    async def copier(self, address: Any) -> Copy:
        import grpc

        from kvferry.kv.transfer.grpc import OPTIONS

        channel = grpc.aio.insecure_channel(join_address(LOOPBACK, address), OPTIONS)

        async def copy(start: int, end: int) -> None:
            async for data in channel.unary_stream("/B/Read")(_RANGE.pack(start, end)):
                self.pool[start : (start := start + len(data))] = np.frombuffer(data, np.uint8)

        return copy


class ActorCall(Limit):
    name = "one actor call"

    async def offer(self) -> Any:
        import ray

        return ray.get_runtime_context().current_actor

    async def copier(self, address: Any) -> Copy:
        async def copy(start: int, end: int) -> None:
            self.pool[start:end] = await address.part.remote(start, end)

        return copy


class NixlWrite(Limit):
    """It copies towards the source, so it uses memory of the pools' size in their place."""

    name = "one NIXL write"

    async def offer(self) -> Any:
        from kvferry.kv.transfer.nixl_agent import Agent

        self._agent = Agent(np.ones_like(self.pool))
        return self._agent.card

    async def copier(self, address: Any) -> Copy:
        await self.offer()
        self._agent.meet(address)
        return self._agent.write


LIMITS: dict[str, type[Limit]] = {
    "shm": Limit,
    "tcp": RawSocket,
    "gloo": OneTensor,
    "grpc": GrpcStream,
    "kvtransfer": NixlWrite,
    "rayrpc": ActorCall,
}
