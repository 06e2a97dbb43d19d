"""A proxy that keeps what an agent sends, and what kvferry answers."""

import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


@dataclass
class Exchange:
    path: str
    headers: dict
    content: bytes
    reply: httpx.Response


@contextmanager
def recording(server, before=lambda _body: None):
    """Gives the proxy's address and its POSTs so far. `before` sees each body first."""
    exchanges = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            content = self.rfile.read(int(self.headers["Content-Length"]))
            before(json.loads(content))
            reply = server.http.post(self.path, headers=dict(self.headers), content=content)
            exchanges.append(Exchange(self.path, dict(self.headers), content, reply))
            self.send_response(reply.status_code)
            self.send_header("Content-Type", reply.headers["Content-Type"])
            self.send_header("Content-Length", str(len(reply.content)))
            self.end_headers()
            self.wfile.write(reply.content)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,)).start()
        try:
            yield f"localhost:{proxy.server_port}", exchanges
        finally:
            proxy.shutdown()
