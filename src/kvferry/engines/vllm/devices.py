"""Giving each vLLM its GPUs."""

import os
import re
import subprocess
from contextlib import suppress

from kvferry.engines.cores import share_of_cores
from kvferry.engines.plan import DeviceAssignment
from kvferry.engines.settings import EngineSettings
from kvferry.protocol.errors import UsageError


def visible_gpus() -> list[str]:
    """As `CUDA_VISIBLE_DEVICES` would name them. Our own torch may be a build that sees none."""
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
        count = instances or 2
        environment = share_of_cores(count * ranks) | {"VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        return [DeviceAssignment(("cpu",), count, environment)] * count

    named = {f"cuda:{index}": gpu for index, gpu in enumerate(gpus)}
    usable = [name for name in named if device in ("auto", "cuda", name)]
    if len(usable) < ranks:
        raise UsageError(
            f"This vLLM is built for GPUs, and --tensor-parallel-size {ranks} needs that many for "
            f"an instance. With --device {device} there are {len(usable)}. "
            "To serve on a CPU, use --engine torch."
        )
    groups = [tuple(usable[n * ranks : (n + 1) * ranks]) for n in range(len(usable) // ranks)]
    chosen = [groups[index % len(groups)] for index in range(instances or len(groups))]
    return [
        DeviceAssignment(
            group,
            chosen.count(group),
            {"CUDA_VISIBLE_DEVICES": ",".join(map(named.__getitem__, group))},
        )
        for group in chosen
    ]
