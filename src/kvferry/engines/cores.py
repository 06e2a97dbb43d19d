"""Shares this machine's cores between processes that compute."""

import os
from contextlib import suppress
from pathlib import Path


def share_of_cores(processes: int) -> dict[str, str]:
    """The environment that keeps each of `processes` to its share."""
    return thread_limits(max(1, usable_cores() // processes), is_alone=processes == 1)


def thread_limits(cores: int, *, is_alone: bool) -> dict[str, str]:
    threads = str(cores)
    # A thread that spins while it waits for work takes a neighbour's core.
    asleep = {} if is_alone else {"OMP_WAIT_POLICY": "PASSIVE", "KMP_BLOCKTIME": "0"}
    return asleep | {
        "OMP_NUM_THREADS": threads,
        "MKL_NUM_THREADS": threads,
        "OPENBLAS_NUM_THREADS": threads,
        "VECLIB_MAXIMUM_THREADS": threads,
    }


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with suppress(OSError, ValueError):  # A container may see more cores than it may use.
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores or 1, quota // period)
    return cores or 1
