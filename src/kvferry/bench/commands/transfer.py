"""`kvferry bench transfer`."""

import argparse
import logging
import os
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta

from kvferry.cli import results
from kvferry.cli.commands import Commands, add_command
from kvferry.cli.config import options
from kvferry.cli.tables import console, table
from kvferry.config.bounds import PositiveInt, Text
from kvferry.config.values import Value
from kvferry.kv.transfer.settings import TransferSettings
from kvferry.protocol.errors import UsageError
from kvferry.rpc.auth import Secret

log = logging.getLogger(__name__)

_Megabytes = Annotated[int, Meta(gt=0, le=4096)]
_LEAST_POOL_MB = 256
_PATIENT_S = 60.0


@dataclass(frozen=True)
class CopySettings:
    backends: Text | None = None
    """Backends, with commas between them. By default all that are installed, but for nccl."""

    sizes_mb: Text = "8,64,256"
    """The sizes of a copy, with commas between them."""

    block_kb: Annotated[int, Meta(ge=4, le=65536)] = 1024
    """The size of a block."""

    kvtransfer_protocol: Literal["tcp", "rdma"] = "tcp"
    """As for serve."""

    rounds: PositiveInt = 5
    """Turns for a backend and its limit, at each size. The figures are their medians."""

    json: bool = False
    """Print the figures as JSON, not as a table."""


@dataclass(frozen=True)
class BenchTransferSettings:
    benchmark: CopySettings


def register(commands: Commands) -> None:
    options.add_flags(add_command(commands, "transfer", bench_transfer), BenchTransferSettings)


def bench_transfer(args: argparse.Namespace) -> None:
    """Copy blocks between two processes with each backend, beside what its library can do."""
    from kvferry.bench.transfer import MB, TARGET, Setup, time_backend
    from kvferry.bench.transfer_limits import LIMITS
    from kvferry.kv.transfer.registry import check_backend

    settings = options.load(BenchTransferSettings, args, os.environ).benchmark
    sizes = [Value(n.strip(), "--sizes-mb").parse(_Megabytes) for n in settings.sizes_mb.split(",")]
    names = (settings.backends or ",".join(LIMITS)).split(",")
    one_with_a_limit: Any = Literal[tuple(LIMITS)]
    block_bytes, speeds = settings.block_kb << 10, []
    for name in [Value(name.strip(), "--backends").parse(one_with_a_limit) for name in names]:
        transfer = TransferSettings(
            name, settings.kvtransfer_protocol, transfer_timeout_s=_PATIENT_S
        )
        try:
            check_backend(name, transfer, "cpu")
        except UsageError as error:
            if settings.backends:
                raise
            log.warning("Left out: %s", error)
            continue
        log.info("Timing %s", name)
        blocks = max(_LEAST_POOL_MB, *sizes) * MB // block_bytes
        speeds += time_backend(
            Setup(transfer, Secret(), block_bytes, blocks), sizes, settings.rounds
        )
    if settings.json:
        results.print_json({"speeds": speeds})
        return
    rows = [
        (
            *(s.backend, s.megabytes, f"{s.gb_per_s:.2f}", s.limit, f"{s.limit_gb_per_s:.2f}"),
            f"{s.share:.0%}" + ", missed" * (s.share < TARGET),
        )
        for s in speeds
    ]
    console.print(table(("backend", "MB", "GB/s", "limit", "GB/s", "share"), rows))
    console.print(f"\nThe target is {TARGET:.0%} of the limit.")
