"""Runs replays on all cores. They are deterministic, so the number of cores changes no result."""

import multiprocessing
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, wait
from contextlib import contextmanager
from typing import Any

from kvferry.engines.cores import usable_cores
from kvferry.processes import exit_after
from kvferry.protocol.errors import CommandError
from kvferry.simulator.replay import Scenario, replay
from kvferry.simulator.workloads.run import RunResult

_CONTEXT = multiprocessing.get_context("spawn")
_POLL_S = 0.2

_progress: Any = None


@contextmanager
def workers(count: int, counter: Any = None) -> Iterator[ProcessPoolExecutor]:
    """A pool whose workers end with the context or with this process, even in mid-job."""
    pool = ProcessPoolExecutor(count, _CONTEXT, _start_worker, (counter,))
    try:
        yield pool
    except BrokenExecutor:
        raise CommandError("A worker process died. It may have run out of memory.") from None
    finally:
        for child in multiprocessing.active_children():
            child.kill()
        pool.shutdown(cancel_futures=True)


def cores_for(jobs: int) -> int:
    return min(jobs, usable_cores())


def replay_all(
    scenarios: list[Scenario], on_progress: Callable[[int], object]
) -> Iterator[RunResult]:
    """Yields the runs in order. `on_progress` is told how much of their `length` is done."""
    counter = _CONTEXT.RawValue("q", 0)  # Without a lock it may miss a count, which a bar can bear.
    with workers(cores_for(len(scenarios)), counter) as pool:
        pending = [pool.submit(_replay, scenario) for scenario in scenarios]
        while pending:
            if wait(pending[:1], _POLL_S).done:
                yield pending.pop(0).result()
            on_progress(counter.value)


def _start_worker(counter: Any) -> None:
    global _progress
    _progress = counter
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if parent := multiprocessing.parent_process():
        exit_after(parent.join)


def _replay(scenario: Scenario) -> RunResult:
    def count() -> None:
        _progress.value += 1

    return replay(scenario, count)
