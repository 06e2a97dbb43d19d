"""Assigns torch instances to the CPU or to GPUs."""

import re
from dataclasses import replace

import torch

from kvferry.engines.cores import share_of_cores
from kvferry.engines.plan import DeviceAssignment, round_robin
from kvferry.protocol.errors import UsageError


def assign_devices(
    device: str, instances: int | None, cluster_gpus: int | None
) -> list[DeviceAssignment]:
    assignments = round_robin([(name,) for name in _devices(device, cluster_gpus)], instances)
    environment = share_of_cores(len(assignments))
    return [replace(assignment, environment=environment) for assignment in assignments]


def bind_thread(device: torch.device) -> None:
    """A new thread is on GPU 0, where its first call would take memory for a context."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def _devices(device: str, cluster_gpus: int | None) -> list[str]:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise UsageError(f"--device must be auto, cpu, cuda or cuda:N; not {device!r}.")
    # The count includes GPUs whose driver is too old for this torch.
    usable = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [f"cuda:{index}" for index in range(usable if cluster_gpus is None else cluster_gpus)]
    if device == "cpu" or (device == "auto" and not gpus):
        return ["cpu"]
    if gpus and device in ("auto", "cuda"):
        return gpus
    if device not in gpus:
        have = ", ".join(gpus) or "none"
        place = "this machine" if cluster_gpus is None else "the Ray cluster"
        raise UsageError(
            f"--device {device} needs that CUDA device, and {place} has {have}. "
            "Use --device auto or cpu."
        )
    return [device]
