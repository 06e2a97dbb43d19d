"""The grpc backend: blocks stream in answer to calls, which the cluster's secret signs."""

import hmac
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc
import msgspec

from kvferry.kv.blocks import scatter
from kvferry.kv.transfer.backend import Backend, TransferContext
from kvferry.protocol.block_hashes import BlockHash
from kvferry.rpc.addresses import join_address

OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.so_reuseport", 0),
    ("grpc.use_local_subchannel_pool", 1),
]

_SIGNATURE = "signature-bin"
_CHANNELS_KEPT = 64
_MESSAGE_BYTES = 1 << 20


class Grpc(Backend):
    batch_mb = 16

    def __init__(self, context: TransferContext) -> None:
        super().__init__(context)
        self._channels: OrderedDict[str, Any] = OrderedDict()

    @asynccontextmanager
    async def listen(self) -> AsyncIterator[str]:
        methods = {"Read": grpc.unary_stream_rpc_method_handler(self._answer)}
        service = grpc.method_handlers_generic_handler("kvferry.Blocks", methods)
        server = grpc.aio.server(handlers=[service], options=OPTIONS)
        port = server.add_insecure_port(join_address(self.context.host, 0))
        await server.start()
        try:
            yield join_address(self.context.host, port)
        finally:
            self._channels.clear()
            await server.stop(None)

    async def read(self, address: str, hashes: list[BlockHash], into: list[memoryview]) -> int:
        request = msgspec.msgpack.encode(hashes)
        call = self._channel(address).unary_stream("/kvferry.Blocks/Read")
        signature = [(_SIGNATURE, self.context.secret.sign("read", request))]
        # With the deadline, the source gives up too.
        stream = call(request, metadata=signature, timeout=self.context.settings.transfer_timeout_s)
        count = 0
        try:
            async for data in stream:
                count += scatter(data, into[count:])
        except grpc.aio.AioRpcError as error:
            self._channels.pop(address, None)  # It would back off before it tried again.
            raise ConnectionError(error.details()) from None
        finally:
            stream.cancel()
        return count

    def _channel(self, address: str) -> Any:
        """Keeps the most recent channels. One that is dropped closes after its last call."""
        channels = self._channels
        channel = channels.pop(address, None) or grpc.aio.insecure_channel(address, OPTIONS)
        channels[address] = channel
        if len(channels) > _CHANNELS_KEPT:
            channels.popitem(last=False)
        return channel

    async def _answer(self, request: bytes, context: Any) -> None:
        signature = dict(context.invocation_metadata()).get(_SIGNATURE, b"")
        if not hmac.compare_digest(signature, self.context.secret.sign("read", request)):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "It lacks the cluster's secret.")
        hashes = msgspec.msgpack.decode(request, type=list[BlockHash])
        async with self.context.pin_blocks(hashes[: self.batch_blocks]) as blocks:
            step = max(1, _MESSAGE_BYTES // self.context.block_bytes)
            for start in range(0, len(blocks), step):
                await context.write(b"".join(blocks[start : start + step]))
