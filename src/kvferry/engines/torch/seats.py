"""Sharing this machine's GPUs and cores between instances."""

import os
import re
from contextlib import suppress
from pathlib import Path

import torch

from kvferry.engines.plan import Seat
from kvferry.protocol.errors import UsageError


def choose_seats(device: str, instances: int | None) -> list[Seat]:
    devices = _devices(device)
    count = instances or (2 if devices == ["cpu"] else len(devices))
    chosen = [devices[index % len(devices)] for index in range(count)]
    threads = str(max(1, _cores() // count))
    environment = {
        "OMP_NUM_THREADS": threads,
        "MKL_NUM_THREADS": threads,
        "OPENBLAS_NUM_THREADS": threads,
        "VECLIB_MAXIMUM_THREADS": threads,
        # A thread that spins while it waits for work takes a neighbour's core.
        "OMP_WAIT_POLICY": "PASSIVE",
        "KMP_BLOCKTIME": "0",
    }
    return [Seat(device, chosen.count(device), environment) for device in chosen]


def _devices(device: str) -> list[str]:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise UsageError(f"--device must be auto, cpu, cuda or cuda:N; not {device!r}.")
    # The count includes GPUs whose driver is too old for this torch.
    usable = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [f"cuda:{index}" for index in range(usable)]
    if device == "cpu" or (device == "auto" and not gpus):
        return ["cpu"]
    if gpus and device in ("auto", "cuda"):
        return gpus
    if device not in gpus:
        have = ", ".join(gpus) or "none"
        raise UsageError(
            f"--device {device} needs that CUDA device, and this machine has {have}. "
            "Use --device auto or cpu."
        )
    return [device]


def _cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with suppress(OSError, ValueError):  # A container may see more cores than it may use.
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores or 1, quota // period)
    return cores or 1
