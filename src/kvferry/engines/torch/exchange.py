"""The ranks of a unit: they begin each step together, and exchange rows of tensors within it.

It all goes through gloo and host memory. A failed exchange then leaves the device as it was, so
that a survivor's blocks can still be read.
"""

import math
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from kvferry.engines.step_engine import Rank
from kvferry.kv.transfer.collective import KeyStore, dist, gloo_group
from kvferry.protocol.errors import StrandedError

_FOREVER = timedelta(days=36500)
"""Deadlines are the instance's and the supervisor's business."""


class ExpertExchange:
    def __init__(self, rank: Rank) -> None:
        self.rank, self.size = rank.index, rank.size
        self.on_call: Callable[[], object] = lambda: None
        self.is_waiting = False
        self._steps = 0
        self._store = KeyStore(rank.share, rank.read)
        self._group = gloo_group(self._store, rank.index, rank.size, rank.host, _FOREVER)
        self._others = [other for other in range(rank.size) if other != rank.index]
        self._called_for = dict.fromkeys(self._others, 0.0)
        for other in self._others:
            threading.Thread(target=self._listen, args=(other,), daemon=True).start()

    @property
    def is_behind(self) -> bool:
        return max(self._called_for.values()) > self._steps

    def begin_step(self, *, has_work: bool) -> None:
        """A rank with work calls the others, which may be idle."""
        self._steps += 1
        for other in self._others if has_work else ():
            self._wait(self._group.send, [torch.tensor([self._steps])], other, 0)

    def all_to_all(self, rows: Tensor, to_each: list[int], from_each: list[int]) -> Tensor:
        """Send each rank its run of `rows`, and return what they send, in the order of ranks."""
        sent = rows.contiguous().cpu()
        received = sent.new_empty((sum(from_each), *sent.shape[1:]))
        options = dist.distributed_c10d.AllToAllOptions()
        self._wait(self._group.alltoall_base, received, sent, from_each, to_each, options)
        return received.to(rows.device)

    def _wait(self, begin: Callable[..., Any], *args: Any) -> None:
        self.is_waiting = True
        try:
            begin(*args).wait()
        except RuntimeError as error:
            raise StrandedError("its exchange with the other ranks broke") from error
        finally:
            self.is_waiting = False

    def _listen(self, other: int) -> None:
        step = torch.tensor([0])
        with suppress(RuntimeError):
            while True:
                self._group.recv([step], other, 0).wait()
                self._called_for[other] = int(step)
                self.on_call()
        self._called_for[other] = math.inf  # The step that it now takes fails, and says so.
        self.on_call()
