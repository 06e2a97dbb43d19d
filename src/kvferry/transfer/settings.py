from dataclasses import dataclass
from typing import Literal

from kvferry.protocol.bounds import PositiveFloat, PositiveInt

BackendName = Literal["shm", "tcp", "gloo", "nccl", "rayrpc", "grpc", "kvtransfer"]


@dataclass(frozen=True)
class TransferSettings:
    migration_backend: Literal["auto", BackendName] = "auto"
    """How blocks move between instances. auto takes shm within a machine, and between machines
    tcp, or kvtransfer if its protocol is rdma."""

    kvtransfer_protocol: Literal["tcp", "rdma"] = "tcp"
    """What the kvtransfer backend runs on."""

    transfer_timeout_s: PositiveFloat = 2.0
    """How long connecting, or a batch of up to 8 MB, may take before a copy is given up."""

    max_migration_concurrency: PositiveInt = 4
    """How many migrations may copy into an instance at once. The others wait their turn."""
