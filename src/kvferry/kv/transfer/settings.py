from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from kvferry.config.bounds import PositiveFloat, PositiveInt

BackendName = Literal["shm", "tcp", "gloo", "nccl", "rayrpc", "grpc", "kvtransfer"]


@dataclass(frozen=True)
class TransferSettings:
    migration_backend: Literal["auto", BackendName] = "auto"
    """How blocks move between instances. auto takes shm within a machine, and between machines
    tcp, or kvtransfer if its protocol is rdma."""

    kvtransfer_protocol: Literal["tcp", "rdma"] = "tcp"
    """The transport of the kvtransfer backend."""

    transfer_timeout_s: PositiveFloat = 2.0
    """How long connecting, or copying one batch, may take before a transfer is aborted."""

    migration_batch_mb: Annotated[int, Meta(gt=0, le=1024)] | None = None
    """The maximum size of a transfer's batch. By default from 2 to 32, depending on the backend."""

    max_migration_concurrency: PositiveInt = 4
    """How many migrations may copy into an instance at once. The others wait their turn."""

    encrypt_kv_transfer: bool = True
    """Whether the tcp backend encrypts its copies. A copy is encrypted if either end asks for it.
    The other backends never encrypt."""
