"""Replays on all cores. Each is deterministic, so results don't depend on their number."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.pool import Pool
from typing import Any

from kvferry.simulator.replay import Scenario, replay
from kvferry.workloads.run import Run

_CONTEXT = multiprocessing.get_context("spawn")
_POLL_S = 0.2

_requests_done: Any = None


@contextmanager
def workers(jobs: int, counter: Any = None) -> Iterator[Pool]:
    with _CONTEXT.Pool(min(jobs, os.cpu_count() or 1), _start_worker, (counter,)) as pool:
        yield pool


def replay_all(scenarios: list[Scenario], on_progress: Callable[[int], object]) -> Iterator[Run]:
    """Yields the runs in order. `on_progress` is told how many requests have ended, in all."""
    counter = _CONTEXT.Value("q", 0)
    with workers(len(scenarios), counter) as pool:
        runs = pool.imap(_replay, scenarios)
        for _ in scenarios:
            while True:
                on_progress(counter.value)
                try:
                    yield runs.next(_POLL_S)
                    break
                except multiprocessing.TimeoutError:
                    continue
    on_progress(counter.value)


def _start_worker(counter: Any) -> None:
    global _requests_done
    _requests_done = counter
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends the pool.


def _replay(scenario: Scenario) -> Run:
    parent = multiprocessing.parent_process()

    def count() -> None:
        if parent and not parent.is_alive():
            os._exit(1)
        with _requests_done.get_lock():
            _requests_done.value += 1

    return replay(scenario, count)
