"""Finds the fastest kernel for each shape of weight and number of rows.

Kernels round differently. So the first instance on a machine saves its choices, and the others, and
later ones, compute as it does.
"""

import logging
import os
import platform
import time
from collections import defaultdict
from contextlib import suppress
from itertools import cycle, product
from pathlib import Path
from statistics import median

import msgspec
import torch
from filelock import FileLock
from torch import Tensor

from kvferry.config.files import cache_folder
from kvferry.engines.torch.linear.kernels import Kernel
from kvferry.protocol.block_hashes import fingerprint

log = logging.getLogger(__name__)

ROW_COUNTS = (1, 2, 4, 8, 16, 64)
"""Each stands for the counts down to the one before it, and the last for all larger ones too."""

Choices = list[str]
"""A kernel's name for each of `ROW_COUNTS`."""

_LEAST_VALUES = 1 << 16
"""With a smaller weight, the call takes longer than the arithmetic."""
_MOST_VALUES = 1 << 23
"""Only so much of a weight is timed, so that a large model takes no longer."""
_ROUNDS = 5
_MARGIN = 0.95
"""A kernel replaces the default only if it takes less than this share of its time."""
_ISA_VARIABLES = (
    "ATEN_CPU_CAPABILITY",
    "FBGEMM_ENABLE_INSTRUCTIONS",
    "MKL_ENABLE_INSTRUCTIONS",
    "ONEDNN_MAX_CPU_ISA",
)


def choose_kernels(kernels: dict[str, Kernel], weights: list[Tensor]) -> Choices:
    """The weights have one shape and dtype."""
    if weights[0].numel() < _LEAST_VALUES:
        return [next(iter(kernels))] * len(ROW_COUNTS)
    name = fingerprint(
        _machine(), list(kernels), ROW_COUNTS, tuple(weights[0].shape), str(weights[0].dtype)
    )
    try:
        path = cache_folder("kernels") / f"{name}.json"
        with FileLock(path.with_suffix(".lock")):
            if not (choices := _saved(path, kernels)):
                path.write_bytes(msgspec.json.encode(choices := _timed(kernels, weights)))
            return choices
    except OSError as error:
        log.warning("Using the default kernel, as a timed choice can't be saved: %s", error)
        return [next(iter(kernels))] * len(ROW_COUNTS)


def fastest(seconds: dict[str, list[float]]) -> str:
    """Takes each kernel's time in each round, with the default kernel first."""
    default = next(iter(seconds))
    medians = {name: median(times) for name, times in seconds.items()}
    best = min(medians, key=medians.__getitem__)
    return best if medians[best] < _MARGIN * medians[default] else default


def _saved(path: Path, kernels: dict[str, Kernel]) -> Choices | None:
    with suppress(FileNotFoundError, msgspec.DecodeError):
        choices = msgspec.json.decode(path.read_bytes(), type=Choices)
        if len(choices) == len(ROW_COUNTS) and kernels.keys() >= set(choices):
            return choices
    return None


def _timed(kernels: dict[str, Kernel], weights: list[Tensor]) -> Choices:
    outputs, inputs = weights[0].shape
    inputs = min(inputs, max(1, _MOST_VALUES // outputs))
    samples = [weight[:, :inputs] for weight in weights]
    for sample in samples:
        sample.T.flatten()[:: 1 << 10].sum()  # No kernel should be charged for paging it in.
    # As in a step, each call gets another layer's weight, which isn't in the CPU's cache.
    next_samples, choices = cycle(samples), []
    for count in ROW_COUNTS:
        rows = torch.ones(count, inputs, dtype=weights[0].dtype)
        able = [name for name, kernel in kernels.items() if kernel.takes(count)]
        seconds = defaultdict[str, list[float]](list)
        for _, name in product(range(_ROUNDS), able):
            # Unlike the wall clock, this leaves out other instances that are starting.
            start = time.thread_time()
            kernels[name].multiply(rows, next(next_samples))
            seconds[name].append(time.thread_time() - start)
        choices.append(fastest(seconds))
    log.debug("Kernels for %s rows by %s: %s", ROW_COUNTS, tuple(weights[0].shape), choices)
    return choices


def _machine() -> list[object]:
    """What decides a kernel's speed. Machines of several kinds may share a home folder."""
    cpu = [platform.machine()]
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        cpu += sorted({x for x in lines if x.startswith(("model", "flags", "CPU part"))})
    limits = [os.environ.get(name) for name in _ISA_VARIABLES]
    return [cpu, limits, torch.get_num_threads(), str(torch.__version__)]
