"""A NIXL agent that knows one buffer, in host memory or on a GPU. vLLM's workers load this too."""

import asyncio
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

_POLL_S = 0.001
_IDLE_WAIT_US = 100_000


class Card(NamedTuple):
    """What a peer needs to write to an agent's buffer."""

    metadata: bytes
    address: int
    gpu: int | None


class Agent:
    """One end of a pair. It uses NIXL's bindings, since its Python API starts a busy thread."""

    def __init__(self, buffer: Any) -> None:
        """`buffer` is a contiguous numpy array or torch tensor."""
        build = "nixl_cu12" if find_spec("nixl_cu12") or not find_spec("nixl_cu13") else "nixl_cu13"
        self._nixl = nixl = import_module(f"{build}._bindings")  # UCX reads its settings now.
        self.buffer = buffer
        is_tensor = hasattr(buffer, "data_ptr")
        address = buffer.data_ptr() if is_tensor else buffer.ctypes.data
        gpu = buffer.device.index if is_tensor and buffer.is_cuda else None
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, _IDLE_WAIT_US
        with _as_connection_error():
            self._agent: Any = nixl.nixlAgent(secrets.token_hex(8), config)
            self._agent.createBackend("UCX", {})
            whole = nixl.nixlRegDList(self._memory(gpu), [(address, buffer.nbytes, gpu or 0, "")])
            self._agent.registerMem(whole, [])
            self.card = Card(self._agent.getLocalMD(), address, gpu)

    def meet(self, card: Card) -> None:
        with _as_connection_error():
            self._peer, self._peers_card = self._agent.loadRemoteMD(card.metadata), card

    async def write(self, start: int, end: int) -> None:
        """Copies a range of our buffer into the same range of the peer's.

        The source writes, because over TCP, UCX aborts a process that answers a reader that left.
        No local names NIXL's agent, or a traceback would keep it running after `close`.
        """
        nixl = self._nixl
        ours, theirs = (
            nixl.nixlXferDList(self._memory(gpu), [(address + start, end - start, gpu or 0)])
            for _, address, gpu in (self.card, self._peers_card)
        )
        with _as_connection_error():
            transfer = self._agent.createXferReq(nixl.NIXL_WRITE, ours, theirs, self._peer, "", [])
            try:
                status = self._agent.postXferReq(transfer, b"")
                while status == nixl.NIXL_IN_PROG:
                    await asyncio.sleep(_POLL_S)
                    status = self._agent.getXferStatus(transfer)
            finally:
                self._agent.releaseXferReq(transfer)
        if status != nixl.NIXL_SUCCESS:
            raise ConnectionError(f"NIXL said {status}")

    def close(self) -> None:
        self._agent = None  # before its buffer

    def _memory(self, gpu: int | None) -> Any:
        return self._nixl.DRAM_SEG if gpu is None else self._nixl.VRAM_SEG


def configure(host: str, protocol: str, *, on_gpu: bool = False) -> None:
    """Left to itself, UCX listens on every interface, and takes over some signals."""
    import psutil  # It comes with NIXL's extra, and with vLLM.

    defaults = {"UCX_TLS": "ib", "UCX_HANDLE_ERRORS": "none", "UCX_DEBUG_SIGNO": "0"}
    if protocol == "tcp":
        addresses = psutil.net_if_addrs().items()
        own = (name for name, some in addresses if any(one.address == host for one in some))
        defaults |= {"UCX_TLS": "tcp", "UCX_NET_DEVICES": next(own, "lo")}
    if on_gpu:
        defaults["UCX_TLS"] += ",cuda_copy,cuda_ipc"
    for name, value in (defaults | {"NIXL_LOG_LEVEL": "FATAL"}).items():
        os.environ.setdefault(name, value)


@contextmanager
def _as_connection_error() -> Iterator[None]:
    """NIXL's errors have no base class of their own."""
    try:
        yield
    except Exception as error:
        raise ConnectionError(f"NIXL failed: {error!r}") from error
