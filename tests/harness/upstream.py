"""Model servers that the tests run themselves, for `--engine remote`."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx

from tests.harness.server import Server, wait_for

# One client for all calls, since making one takes longer than a call.
_HTTP = httpx.Client(limits=httpx.Limits(max_keepalive_connections=0), trust_env=False)


class Upstream:
    def __init__(self, command, **popen):
        """`command` makes the arguments from a port."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self._command, self._popen = list(map(str, command(port))), popen

    def __enter__(self):
        def answers():
            assert self.process.poll() is None
            with suppress(httpx.TransportError):
                return _HTTP.get(f"{self.url}/health").status_code != 503

        self.process = subprocess.Popen(self._command, process_group=0, **self._popen)
        try:
            wait_for(answers, within_s=280)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def control(self, **state):
        return _HTTP.post(f"{self.url}/control", json=state).json()


def stand_in(kind, *key):
    script = Path(__file__).with_name("stand_in.py")
    return Upstream(lambda port: [sys.executable, script, kind, port, *key])


@contextmanager
def remote(upstreams, *flags, kind=Server, **options):
    """Start the upstreams, and a server of that kind in front of them."""
    with ExitStack() as stack:
        for upstream in upstreams:
            stack.enter_context(upstream)
        urls = [word for upstream in upstreams for word in ("--upstream", upstream.url)]
        server = stack.enter_context(kind("--engine", "remote", *urls, *flags, **options))
        server.upstreams = {upstream.url: upstream for upstream in upstreams}
        yield server


class KillsTheUpstream:
    def kill(self, server, instance):
        upstream = server.upstreams[server.instances()[instance]["upstream"]]
        upstream.__exit__()
        wait_for(lambda: instance not in server.instances())
        upstream.__enter__()
