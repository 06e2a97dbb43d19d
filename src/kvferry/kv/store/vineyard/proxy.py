"""The instance's end of the Vineyard store. It passes each call to the client process."""

import os
import socket
import threading
from collections.abc import Mapping
from typing import Any

import msgspec

from kvferry.kv.store.backend import RefusedError, StoreError, Value
from kvferry.processes import start_module
from kvferry.rpc.framing import msgpack_frame, receive_frame


class VineyardStore:
    def __init__(self, path: str, limit_bytes: int) -> None:
        try:
            with socket.socket(socket.AF_UNIX) as probe:  # It is cheaper than a process.
                probe.setblocking(False)
                probe.connect(path)
            self._process = start_module(
                "kvferry.kv.store.vineyard.client",
                *(path, str(limit_bytes)),
                environment=os.environ | {"PYTHONWARNINGS": "ignore"},
            )
        except OSError as error:
            raise StoreError(error.strerror or str(error)) from None
        self._lock = threading.Lock()
        try:
            self.touch([])
        except StoreError:
            self.close()
            raise

    def touch(self, names: list[str]) -> list[bool]:
        return list(self._call("touch", names))

    def get(self, names: list[str]) -> list[Value | None]:
        return list(self._call("get", names))

    def put(self, values: Mapping[str, Value]) -> None:
        if not self._call("put", values):
            raise RefusedError("the server is out of memory")

    def delete(self, names: list[str]) -> None:
        self._call("delete", names)

    def close(self) -> None:
        self._process.kill()

    def _call(self, method: str, argument: object) -> Any:
        try:
            with self._lock:
                self._process.socket.sendall(msgpack_frame((method, argument)))
                error, result = msgspec.msgpack.decode(receive_frame(self._process.socket))
        except OSError:
            raise StoreError("its client ended") from None
        if error:
            raise StoreError(error)
        return result
