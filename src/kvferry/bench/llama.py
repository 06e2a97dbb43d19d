"""llama.cpp's server, as a reference for the engine."""

import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO

import httpx

from kvferry.protocol.errors import CommandError

_POLL_S = 0.1


@dataclass(frozen=True)
class LlamaServer:
    program: str
    gguf: str
    dtype: str

    @contextmanager
    def running(
        self, threads: str, slots: int, slot_tokens: int
    ) -> Iterator[Callable[[list[tuple[list[int], int]]], None]]:
        """Yields a function that sends its prompts all at once, and waits for their answers."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        kv = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}[self.dtype]
        flags = (
            f"--host 127.0.0.1 --port {port} --threads {threads} --parallel {slots} "
            f"--ctx-size {slots * (slot_tokens + 1)} --cache-type-k {kv} --cache-type-v {kv} "
            f"--cache-ram 0 --threads-http {slots + 2}"
        )
        command = [self.program, "--model", self.gguf, *flags.split()]
        with (
            tempfile.TemporaryFile() as log,
            httpx.Client(
                base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False
            ) as http,
            ThreadPoolExecutor(slots) as clients,
            subprocess.Popen(command, stdout=log, stderr=log) as process,
        ):

            def answer_all(asks: list[tuple[list[int], int]]) -> None:
                list(clients.map(lambda ask: _complete(http, *ask), asks))

            try:
                _wait_until_ready(process, http, log)
                yield answer_all
            finally:
                process.kill()


def _wait_until_ready(
    process: "subprocess.Popen[bytes]", http: httpx.Client, log: IO[bytes]
) -> None:
    while process.poll() is None:
        with suppress(httpx.TransportError):
            if http.get("/health").is_success:
                return
        time.sleep(_POLL_S)
    log.seek(0)
    last_lines = log.read().decode(errors="replace").splitlines()[-3:]
    raise CommandError(f"llama-server exited: {' '.join(last_lines)}")


def _complete(http: httpx.Client, prompt: list[int], count: int) -> None:
    body = {"prompt": prompt, "n_predict": count, "temperature": 0, "ignore_eos": True}
    reply = http.post("/completion", json=body | {"cache_prompt": False})
    if reply.json().get("tokens_predicted") != count:
        raise CommandError(f"llama-server didn't give {count} tokens: {reply.text[:300]}")
