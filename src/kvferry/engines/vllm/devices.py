"""Assigns each vLLM its GPUs, or its share of the cores."""

import asyncio
import errno
import logging
import os
import re
import socket
import subprocess
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import replace

from kvferry.engines.cores import share_of_cores
from kvferry.engines.plan import CPU, DeviceAssignment, round_robin
from kvferry.engines.settings import EngineSettings
from kvferry.protocol.errors import UsageError

log = logging.getLogger(__name__)

_LOCK_POLL_S = 0.1


def visible_gpus() -> list[str]:
    """Their names in `CUDA_VISIBLE_DEVICES`. Our torch isn't asked, as it may be a CPU build."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu for gpu in visible.replace(" ", "").split(",") if gpu not in ("", "-1")]
    with suppress(OSError, subprocess.CalledProcessError):
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=True)
        return re.findall(r"^GPU (\d+):", listing.stdout, re.MULTILINE)
    return []


def assign_devices(
    settings: EngineSettings, instances: int | None, gpus: list[str], *, has_cpu_build: bool
) -> list[DeviceAssignment]:
    device, ranks = settings.device, settings.tensor_parallel_size
    if has_cpu_build:
        if device not in ("auto", "cpu"):
            raise UsageError(f"--device is {device}, but this vLLM is built for the CPU.")
        assignments = round_robin([CPU], instances)
        cores = share_of_cores(len(assignments) * ranks) | {"VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        return [replace(assignment, environment=cores) for assignment in assignments]

    named = {f"cuda:{index}": gpu for index, gpu in enumerate(gpus)}
    usable = [name for name in named if device in ("auto", "cuda", name)]
    if len(usable) < ranks:
        raise UsageError(
            f"This vLLM is built for GPUs, and --tensor-parallel-size {ranks} needs that many for "
            f"an instance. With --device {device} there are {len(usable)}. "
            "To serve on a CPU, use --engine torch."
        )
    groups = [tuple(usable[n * ranks : (n + 1) * ranks]) for n in range(len(usable) // ranks)]
    return [
        replace(one, environment={"CUDA_VISIBLE_DEVICES": ",".join(named[d] for d in one.devices)})
        for one in round_robin(groups, instances)
    ]


@asynccontextmanager
async def starting_in_turn(assignment: DeviceAssignment) -> AsyncIterator[None]:
    """Waits until no other vLLM of ours is starting on the GPUs that this process sees.

    vLLM sizes its cache by how much a whole GPU's free memory drops while it loads, so it would be
    charged for a neighbour's weights. A lock is a name among Linux's abstract sockets, which
    Ray's actors share without a common folder, and which a death frees.
    """
    with ExitStack() as locks:
        for gpu in sorted(set(visible_gpus())) if assignment.gpus else ():
            lock = locks.enter_context(socket.socket(socket.AF_UNIX))
            if not _try_lock(lock, gpu):
                log.info("Waiting for another vLLM to finish starting on GPU %s", gpu)
                while not _try_lock(lock, gpu):  # noqa: ASYNC110  The holder is another process.
                    await asyncio.sleep(_LOCK_POLL_S)
        yield


def _try_lock(lock: socket.socket, gpu: str) -> bool:
    try:
        lock.bind(f"\0kvferry-{os.getuid()}-gpu-{gpu}")
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            return False
        raise
    return True
