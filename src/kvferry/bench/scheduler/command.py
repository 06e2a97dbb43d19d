"""Times each workload on a small cluster and a large one, and prints the figures."""

import argparse

from kvferry.bench.harness import report
from kvferry.bench.scheduler.workloads import agent_turns, chats
from kvferry.cli.tables import table
from kvferry.processes import gc_frozen_after

_WORKLOADS = ("chat", chats, 20_000), ("agent", agent_turns, 10_000)


def bench_scheduler(args: argparse.Namespace) -> None:
    """Time the scheduler alone."""
    headers = "workload", "instances", "placements a CPU-second", "fetches", "prefixes moved"
    rows = []
    for name, workload, placements in _WORKLOADS:
        for size in 16, 1000:
            with gc_frozen_after():  # as in the scheduler's process
                cluster = workload("ferry", size, placements)
            cluster.run()
            counts = cluster.counts
            rate = round(counts["placements"] / cluster.cpu_s)
            rows.append((name, size, rate, counts["fetches"], counts["moves"]))
    figures = {"placements": [dict(zip(headers, row, strict=True)) for row in rows]}
    report(args.json, figures, (table(headers, rows), ""))
