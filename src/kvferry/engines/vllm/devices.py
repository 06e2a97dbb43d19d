"""Assigns each vLLM its GPUs, or its share of the cores."""

import os
import re
import subprocess
from contextlib import suppress
from dataclasses import replace

from kvferry.engines.cores import share_of_cores
from kvferry.engines.plan import CPU, DeviceAssignment, round_robin
from kvferry.engines.settings import EngineSettings
from kvferry.protocol.errors import UsageError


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
