"""Encrypts bulk data with AES-128-GCM, under fresh keys that a TLS handshake has carried.

TLS itself has records of 16 kB, which are too small to copy KV at a socket's speed. These records
have no header: both ends know each message's size, and a record of another size fails its check.
"""

import hmac
import secrets
import ssl
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from itertools import count
from typing import TypeVar

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from kvferry.rpc.auth import Secret
from kvferry.rpc.encryption.tls import cluster_context

T = TypeVar("T")

_RECORD_BYTES = 1 << 20
_RECORDS_PER_KEY = 1 << 16
"""Far below the amount of data at which one key of AES-GCM weakens."""
_KEY_BYTES = 16
_NONCE_BYTES = 12
_TAG_BYTES = 16


class RecordCipher:
    """One end of a connection, on which sending and receiving take turns."""

    def __init__(self, sending_key: bytes, receiving_key: bytes) -> None:
        self._sending = _keys_and_nonces(sending_key)
        self._receiving = _keys_and_nonces(receiving_key)
        self._buffer = memoryview(bytearray(_RECORD_BYTES + _TAG_BYTES))

    async def send(self, data: memoryview, send: Callable[[memoryview], Awaitable[None]]) -> None:
        for plain, record in self._records(data):
            key, nonce = next(self._sending)
            key.encrypt_into(nonce, plain, None, record)
            await send(record)

    async def receive(
        self, into: memoryview, receive: Callable[[memoryview], Awaitable[None]]
    ) -> None:
        for plain, record in self._records(into):
            await receive(record)
            key, nonce = next(self._receiving)
            try:
                key.decrypt_into(nonce, record, None, plain)
            except InvalidTag:
                raise ConnectionError("the data was altered on its way") from None

    def _records(self, data: memoryview) -> Iterator[tuple[memoryview, memoryview]]:
        data = data.cast("B")
        for start in range(0, len(data), _RECORD_BYTES):
            plain = data[start : start + _RECORD_BYTES]
            yield plain, self._buffer[: len(plain) + _TAG_BYTES]


async def exchange_keys(
    secret: Secret,
    send: Callable[[bytes], Awaitable[None]],
    receive: Callable[[], Awaitable[bytes]],
    *,
    is_caller: bool,
) -> RecordCipher:
    """Each end draws the key that it will send with. Raises `OSError` if the handshake fails."""
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    context = cluster_context(secret, "blocks", is_caller=is_caller)
    tls = context.wrap_bio(incoming, outgoing, server_side=not is_caller)

    async def flush() -> None:
        if outgoing.pending:
            await send(outgoing.read())

    async def complete(step: Callable[[], T]) -> T:
        while True:
            try:
                return step()
            except ssl.SSLWantReadError:
                await flush()
                incoming.write(await receive())

    await complete(tls.do_handshake)
    tls.write(ours := secrets.token_bytes(_KEY_BYTES))
    theirs = await complete(partial(tls.read, _KEY_BYTES))
    await flush()
    return RecordCipher(ours, theirs)


def _keys_and_nonces(seed: bytes) -> Iterator[tuple[AESGCM, bytes]]:
    """A record's nonce is its number, so none can be dropped, repeated or moved unnoticed."""
    for generation in count():
        key = AESGCM(hmac.digest(seed, generation.to_bytes(8), "sha256")[:_KEY_BYTES])
        for number in range(_RECORDS_PER_KEY):
            yield key, number.to_bytes(_NONCE_BYTES)
