"""Makes the backends that `--migration-backend` names, or says why one can't run here."""

from importlib import import_module
from pathlib import Path

from kvferry.config.plugins import require_extra
from kvferry.kv.transfer.backend import CAN_SHARE_MEMORY, Backend, TransferContext
from kvferry.kv.transfer.settings import BackendName, TransferSettings
from kvferry.protocol.errors import UsageError

_CLASSES: dict[BackendName, str] = {
    "shm": "shm:Shm",
    "tcp": "tcp:Tcp",
    "gloo": "collective:Gloo",
    "nccl": "collective:Nccl",
    "rayrpc": "rayrpc:RayRpc",
    "grpc": "grpc:Grpc",
    "kvtransfer": "nixl:Nixl",
}
_EXTRAS: dict[BackendName, tuple[str, str]] = {
    "rayrpc": ("ray", "ray"),
    "grpc": ("grpc", "grpc"),
    "kvtransfer": ("nixl_cu12", "nixl"),
}
"""The module that a backend needs, and the extra that has it."""


def backend_names(settings: TransferSettings) -> list[BackendName]:
    """The backends to use, fastest first."""
    if settings.migration_backend != "auto":
        return [settings.migration_backend]
    within: list[BackendName] = ["shm"] if CAN_SHARE_MEMORY else []
    over_rdma: list[BackendName] = ["kvtransfer"] if settings.kvtransfer_protocol == "rdma" else []
    return [*within, *over_rdma, "tcp"]


def make_backend(name: BackendName, context: TransferContext) -> Backend:
    check_backend(name, context.settings, context.device)
    module, _, class_name = _CLASSES[name].partition(":")
    try:
        kind = getattr(import_module(f"kvferry.kv.transfer.{module}"), class_name)
        backend: Backend = kind(context)
    except (ImportError, OSError) as error:
        raise UsageError(f"--migration-backend {name} can't start: {error}. Use tcp.") from None
    return backend


def check_backend(
    name: BackendName, settings: TransferSettings, device: str, *, is_here: bool = True
) -> None:
    """Raises `UsageError` if it can't run for an instance on `device`, here or on another node."""
    flag = f"--migration-backend {name}"
    if name in _EXTRAS:
        require_extra(flag, *_EXTRAS[name])
    if name == "shm" and not CAN_SHARE_MEMORY:
        raise UsageError(f"{flag} needs Linux. Use tcp.")
    if name == "nccl" and not device.startswith("cuda"):
        raise UsageError(f"{flag} needs a CUDA device, and the instance has none. Use shm or tcp.")
    is_rdma = name == "kvtransfer" and settings.kvtransfer_protocol == "rdma"
    if is_rdma and is_here and not any(Path("/sys/class/infiniband").glob("*")):
        raise UsageError(
            "--kvtransfer-protocol rdma needs an RDMA device, and this machine has none. Use tcp."
        )
