"""A soak's servers, and what they leave on the machine."""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path

from kvferry.bench.processes import Served, born_at, descendants_of, serving
from kvferry.bench.soak.plan import UNITS
from kvferry.bench.soak.settings import ClusterSettings

_PROFILE = """\
base_ms: 25
prefill_token_ms: 0.1
max_num_batched_tokens: 256
kv_bytes_per_token: 524288
link_gb_per_s: 3
"""
_BLOCKS = 64
"""At the default rate a burst or a lost unit overfills the cluster, and it recovers between."""
_EXIT_WAIT_S = 60.0
_SHM = Path("/dev/shm")


class SoakSite:
    """The folder of the server that is soaked, and all that tells its traces from others'."""

    def __init__(self, folder: Path) -> None:
        self.temporary, self.logs, self.profile = (folder / n for n in ("tmp", "log", "sim.yaml"))
        self.temporary.mkdir()
        self.profile.write_text(_PROFILE)
        self._shm_before = set(_SHM.glob("*"))
        self._processes: dict[int, int] = {}

    def note_processes(self, server: int) -> None:
        """An orphan is nobody's descendant, so they are noted while they are."""
        pids = *self._processes, *descendants_of(server)
        births = {pid: born for pid in pids if (born := born_at(pid))}
        self._processes = {p: b for p, b in births.items() if self._processes.get(p, b) == b}

    def left_behind(self) -> list[str]:
        living = [f"process {pid}" for pid, born in self._processes.items() if born_at(pid) == born]
        shared = [file for file in set(_SHM.glob("*")) - self._shm_before if not _is_anothers(file)]
        return living + sorted(map(str, (*shared, *self.temporary.iterdir())))

    def logged_errors(self) -> list[str]:
        logs = (file.read_text(errors="replace") for file in sorted(self.logs.glob("*")))
        error = re.compile(r"^\S+ \S+ (?:ERROR|CRITICAL) .*|^.*Traceback \(most recent.*", re.M)
        return [line for log in logs for line in error.findall(log)]


def soaked_flags(cluster: ClusterSettings, site: SoakSite) -> list[str]:
    flags = {
        "profile": site.profile,
        "log-dir": site.logs,
        "instances": UNITS * cluster.unit_size,
        "kv-blocks": _BLOCKS,
        "unit-size": cluster.unit_size,
        "disaggregate": cluster.disaggregate,
        "policy": cluster.policy,
        "gateways": cluster.gateways,
    }
    return [f"--{name}={value}" for name, value in flags.items()]


CALM_FLAGS = "--profile=instant", "--instances=1", "--no-enable-prefix-caching", "--no-observe"


@asynccontextmanager
async def sim_server(model: str, temporary: Path, *flags: str) -> AsyncIterator[Served]:
    """It is killed if it won't stop."""
    async with AsyncExitStack() as stack:
        with _environment(temporary):
            served = await stack.enter_async_context(serving(model, "--engine=sim", *flags))
        try:
            yield served
        finally:
            await stop(served)


async def stop(served: Served) -> int:
    for end in served.process.terminate, served.process.kill:
        with suppress(ProcessLookupError, TimeoutError):
            end()
            await asyncio.wait_for(served.process.wait(), _EXIT_WAIT_S)
            break
    code = served.process.returncode
    return await served.process.wait() if code is None else code


@contextmanager
def _environment(temporary: Path) -> Iterator[None]:
    """For a child. Settings that are meant for the soak, or for a real server, stay out of it."""
    before = dict(os.environ)
    for name in filter(lambda name: name.startswith("KVFERRY_"), before):
        del os.environ[name]
    os.environ["TMPDIR"] = str(temporary)
    try:
        yield
    finally:
        del os.environ["TMPDIR"]
        os.environ.update(before)


def _is_anothers(file: Path) -> bool:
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
