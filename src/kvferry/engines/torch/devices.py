"""Sharing this machine's GPUs between instances."""

import re

import torch

from kvferry.engines.cores import share_of_cores
from kvferry.engines.plan import DeviceAssignment
from kvferry.protocol.errors import UsageError


def assign_devices(
    device: str, instances: int | None, cluster_gpus: int | None
) -> list[DeviceAssignment]:
    devices = _devices(device, cluster_gpus)
    count = instances or (2 if devices == ["cpu"] else len(devices))
    chosen = [devices[index % len(devices)] for index in range(count)]
    environment = share_of_cores(count)
    return [DeviceAssignment((device,), chosen.count(device), environment) for device in chosen]


def spare_assignments(
    device: str, taken: list[DeviceAssignment], cluster_gpus: int | None
) -> list[DeviceAssignment]:
    """One on each GPU that is left."""
    assignments = assign_devices(device, None, cluster_gpus)
    return assignments[len(taken) :] if assignments[0].gpus else []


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
