"""Real store servers, which a test can stop, freeze, shrink and corrupt."""

import os
import shutil
import socket
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path

from kvferry.kv.store.backend import StoreError
from kvferry.kv.store.registry import connect
from kvferry.kv.store.settings import StoreSettings
from tests.harness.server import wait_for


class StoreServer:
    process = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self, megabytes=1024):
        self.kill()
        command = list(map(str, self._command(megabytes)))
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=self._folder)
        wait_for(self._listens)
        return self

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def connect(self, limit_bytes=1e9):
        return connect(StoreSettings(self.url, limit_bytes / 1e9, kv_store_timeout_s=60))

    def _listens(self):
        assert self.process.poll() is None
        try:
            self.connect().close()
        except StoreError:
            return False
        return True


class Redis(StoreServer):
    PASSWORD = "open@sesame"

    def __init__(self, folder):
        self._folder = folder
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self.url = f"redis://:open%40sesame@127.0.0.1:{self._port}/1"

    def _command(self, megabytes):
        path = f"{os.environ['PATH']}:{Path(__file__).parents[2]}/.venv-stores/bin"
        program = shutil.which("valkey-server", path=path) or shutil.which(
            "redis-server", path=path
        )
        access = "--bind", "127.0.0.1", "--port", self._port, "--requirepass", self.PASSWORD
        return program, *access, "--save", "", "--maxmemory", f"{megabytes}mb"


class Vineyard(StoreServer):
    def __init__(self, folder):
        self._folder = folder
        self._short = tempfile.TemporaryDirectory()  # A socket's path can't be long.
        self.url = f"vineyard://{self._short.name}/socket"

    def _command(self, megabytes):
        program = Path(find_spec("vineyard").origin).parent / "bdist" / "vineyardd"
        socket_flag = f"--socket={self._short.name}/socket"
        return program, "--meta=local", "--norpc", socket_flag, f"--size={megabytes}Mi"
