"""The instance's end."""

import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any

import msgspec

from kvferry.kv.store.backend import RefusedError, StoreError, Value


class VineyardStore:
    def __init__(self, path: str, limit_bytes: int) -> None:
        try:
            with socket.socket(socket.AF_UNIX) as probe:  # It is cheaper than a process.
                probe.setblocking(False)
                probe.connect(path)
            ours, theirs = socket.socketpair()
            with theirs:
                module = "kvferry.kv.store.vineyard.client"
                command = [sys.executable, "-P", "-Wignore", "-m", module, path, str(limit_bytes)]
                self._process = subprocess.Popen(command, stdin=theirs.fileno())
        except OSError as error:
            raise StoreError(error.strerror or str(error)) from None
        self._line = Connection(ours.detach())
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
        threading.Thread(target=self._process.wait, daemon=True).start()

    def _call(self, method: str, argument: object) -> Any:
        try:
            with self._lock:
                self._line.send_bytes(msgspec.msgpack.encode((method, argument)))
                error, result = msgspec.msgpack.decode(self._line.recv_bytes())
        except (OSError, EOFError):
            raise StoreError("its client ended") from None
        if error:
            raise StoreError(error)
        return result
