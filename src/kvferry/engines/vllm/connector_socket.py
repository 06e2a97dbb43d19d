"""A connector's end of its socket."""

import logging
import os
import socket
import threading
from collections.abc import Callable

from kvferry.engines.vllm import wire
from kvferry.rpc.framing import msgpack_frame, receive_frames

log = logging.getLogger(__name__)


class Line:
    def __init__(
        self, path: str, hello: wire.Frame, answer: Callable[[wire.Frame], wire.Frame | None]
    ) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(path)
        self._sending = threading.Lock()
        self.send(hello)
        threading.Thread(target=self._serve, args=(answer,), name="kvferry", daemon=True).start()

    def send(self, frame: wire.Frame) -> None:
        with self._sending:
            self._socket.sendall(msgpack_frame(frame))

    def _serve(self, answer: Callable[[wire.Frame], wire.Frame | None]) -> None:
        try:
            for payload in receive_frames(self._socket):
                if reply := answer(wire.decode(payload)):
                    self.send(reply)
        except ConnectionError:
            pass
        except Exception:
            log.exception("kvferry's connector failed")
        os._exit(1)  # Without its instance, nobody can reach this vLLM or would ever stop it.
