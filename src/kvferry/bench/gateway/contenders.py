"""Starting kvferry, the stub, and the routers in front of it, all at one pace."""

import asyncio
import os
import socket
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp

from kvferry.bench.gateway.clients import MODEL_NAME, first_token_s
from kvferry.bench.processes import serving
from kvferry.protocol.errors import CommandError
from kvferry.rpc.addresses import LOOPBACK

ROUTERS = {
    "vllm-router": ("vllm-router",),
    "sglang-router": ("python", "-m", "sglang_router.launch_router"),
}
"""Their commands, within their environment's bin."""

_START_S = 90


class Pace(NamedTuple):
    base_ms: float
    sequence_ms: float


class Contender(NamedTuple):
    name: str
    url: str
    pid: int


@asynccontextmanager
async def kvferry(model: str, pace: Pace, *flags: str) -> AsyncIterator[Contender]:
    """The pid is of the process with the gateway, the scheduler and the metrics."""
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as profile:
        print(*(f"{k}: {v}" for k, v in pace._asdict().items()), sep="\n", file=profile, flush=True)
        engine = "--engine", "sim", "--profile", profile.name, "--served-model-name", MODEL_NAME
        room = "--instances", "1", "--max-num-seqs", "4096", "--max-num-batched-tokens", "65536"
        async with serving(model, *engine, *room, *flags) as served:
            yield Contender("kvferry", served.url, served.process.pid)


@asynccontextmanager
async def stub(pace: Pace) -> AsyncIterator[Contender]:
    with socket.create_server((LOOPBACK, 0)) as listener:
        arguments = map(str, (listener.fileno(), *pace))
        command = sys.executable, "-m", "kvferry.bench.gateway.stub", *arguments
        port = listener.getsockname()[1]
        async with _answering("The stub", port, *command, pass_fds=[listener.fileno()]) as running:
            yield running


@asynccontextmanager
async def router(name: str, environment: Path, upstream: str) -> AsyncIterator[Contender]:
    (program, *arguments), port = ROUTERS[name], _free_port()
    flags = {
        "--host": LOOPBACK,
        "--port": port,
        "--worker-urls": upstream,
        "--policy": "round_robin",
        "--prometheus-host": LOOPBACK,
        "--prometheus-port": _free_port(),
        "--log-level": "error",  # kvferry logs no line for a request either.
    }
    arguments += [str(word) for flag in flags.items() for word in flag]
    command = str(environment / "bin" / program), *arguments
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}  # It would look for the stub's tokenizer.
    async with _answering(name, port, *command, env=offline) as running:
        yield running


@asynccontextmanager
async def _answering(name: str, port: int, *command: str, **more: Any) -> AsyncIterator[Contender]:
    url = f"http://{LOOPBACK}:{port}"
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = await asyncio.create_subprocess_exec(*command, stdout=log, stderr=log, **more)
        try:
            if not await _comes_up(url, process):
                log.seek(0)
                raise CommandError(f"{name} didn't start. {log.read()[-500:].strip()}")
            yield Contender(name, url, process.pid)
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()


async def _comes_up(url: str, process: asyncio.subprocess.Process) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(_START_S), aiohttp.ClientSession() as http:
            while process.returncode is None:
                with suppress(CommandError):
                    await first_token_s(http, url)
                    return True
                await asyncio.sleep(0.2)
    return False


def _free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as listener:
        return int(listener.getsockname()[1])
