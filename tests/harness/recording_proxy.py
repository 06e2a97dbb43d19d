"""A TCP proxy on loopback that keeps what passes through it, and can alter it."""

import socket
import threading
from contextlib import suppress


def flip_last_bit(data):
    return data[:-1] + bytes([data[-1] ^ 1])


class RecordingProxy:
    def __init__(self, target_port=None):
        self.target_port = target_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.alter_request = self.alter_reply = lambda data: data
        self._streams, self._sockets = [], [self._listener]

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        for sock in self._sockets:
            _shut_down(sock)
            sock.close()

    def in_front_of(self, address):
        """Returns an address that has 127.0.0.1:PORT in it, with the proxy's port instead."""
        before, _, rest = address.partition("127.0.0.1:")
        port, slash, route = rest.partition("/")
        self.target_port = int(port)
        return f"{before}{self.address}{slash}{route}"

    @property
    def recorded(self):
        return b"".join(map(bytes, self._streams))

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                self._sockets += [near, far := socket.socket()]
                far.connect_ex(("127.0.0.1", self.target_port))  # Its first read fails instead.
                for args in ((near, far, "alter_request"), (far, near, "alter_reply")):
                    threading.Thread(target=self._relay, args=args, daemon=True).start()

    def _relay(self, source, target, alter):
        self._streams.append(stream := bytearray())
        with suppress(OSError):
            while data := source.recv(1 << 16):
                stream += data
                target.sendall(getattr(self, alter)(data))
        _shut_down(target)


def _shut_down(sock):
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
