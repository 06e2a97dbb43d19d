"""A soak's servers, and what they leave on the machine."""

import os
import re
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager, suppress
from pathlib import Path

from kvferry.bench.processes import start_ticks
from kvferry.bench.servers import RunningServer, sim_server
from kvferry.bench.soak.plan import UNITS
from kvferry.bench.soak.settings import ClusterSettings

_Starting = AbstractAsyncContextManager[RunningServer]

PROFILE = {
    "base_ms": 25,
    "prefill_token_ms": 0.1,
    "max_num_batched_tokens": 256,
    "kv_bytes_per_token": 524288,
    "link_gb_per_s": 3,
}
BLOCKS = 64
"""At the default rate a burst or a lost unit overfills the cluster, and it recovers between."""
_SHM = Path("/dev/shm")


class Footprint:
    """The soaked server's folders, and the processes and files that it could leave behind."""

    def __init__(self, folder: Path) -> None:
        self.temporary, self.logs = folder / "tmp", folder / "log"
        self.temporary.mkdir()
        self._shm_before = set(_SHM.glob("*"))
        self._processes: dict[int, int] = {}

    def note_processes(self, descendants: Iterable[int]) -> None:
        """Remember the server's descendants now, since an orphan can't be traced back later."""
        pids = *self._processes, *descendants
        births = {pid: born for pid in pids if (born := start_ticks(pid))}
        self._processes = {p: b for p, b in births.items() if self._processes.get(p, b) == b}

    def left_behind(self) -> list[str]:
        living = [
            f"process {pid}" for pid, born in self._processes.items() if start_ticks(pid) == born
        ]
        shared = [file for file in set(_SHM.glob("*")) - self._shm_before if not _is_foreign(file)]
        return living + sorted(map(str, (*shared, *self.temporary.iterdir())))

    def logged_errors(self) -> list[str]:
        logs = (file.read_text(errors="replace") for file in sorted(self.logs.glob("*")))
        error = re.compile(r"^\S+ \S+ (?:ERROR|CRITICAL) .*|^.*Traceback \(most recent.*", re.M)
        return [line for log in logs for line in error.findall(log)]


def soaked_server(cluster: ClusterSettings, footprint: Footprint) -> _Starting:
    flags = {
        "log-dir": footprint.logs,
        "instances": UNITS * cluster.unit_size,
        "kv-blocks": BLOCKS,
        "unit-size": cluster.unit_size,
        "disaggregate": cluster.disaggregate,
        "policy": cluster.policy,
        "gateways": cluster.gateways,
    }
    words = (f"--{name}={value}" for name, value in flags.items())
    return _server(str(footprint.temporary), *words, profile=PROFILE)


def reference_server(temporary: str) -> _Starting:
    """The server whose answers count as right."""
    flags = "--profile=instant", "--instances=1", "--no-enable-prefix-caching", "--no-observe"
    return _server(temporary, *flags)


def environment_with(temporary: str) -> dict[str, str]:
    """Settings that are meant for the soak, or for a real server, must not reach its servers."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("KVFERRY_")}
    return kept | {"TMPDIR": temporary}


def _server(temporary: str, *flags: str, profile: dict[str, float] | None = None) -> _Starting:
    environment = environment_with(temporary)
    # No connection outlives its request, so that open files can be counted at rest.
    return sim_server(*flags, profile=profile, environment=environment, keep_alive=False)


def _is_foreign(file: Path) -> bool:
    """Ours have all ended, so only another program can have it mapped, or have just removed it."""
    try:
        mapping = b" %d +/dev/shm/" % file.stat().st_ino  # A semaphore is mapped by another name.
    except FileNotFoundError:
        return True
    for maps in Path("/proc").glob("[0-9]*/maps"):
        with suppress(OSError):
            if re.search(mapping, maps.read_bytes()):
                return True
    return False
