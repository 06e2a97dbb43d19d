"""Servers that a benchmark starts, and what they use of the machine. Linux only."""

import asyncio
import re
import signal
import sys
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from kvferry.protocol.errors import CommandError, UsageError

_LINES_KEPT = 200


@dataclass(frozen=True, eq=False)
class Served:
    url: str
    process: asyncio.subprocess.Process
    last_lines: deque[str]


def require_linux(what: str) -> None:
    if sys.platform != "linux":
        raise UsageError(f"{what} measures processes through /proc, so it needs Linux.")


def unwind_on_signals() -> None:
    """Have SIGTERM act as Ctrl-C, which `asyncio.run` turns into a cancel: servers get stopped."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))


@asynccontextmanager
async def serving(*arguments: str) -> AsyncIterator[Served]:
    """`kvferry serve`, on any free port."""
    command = sys.executable, "-m", "kvferry", "serve", "--port", "0", *arguments
    process = await asyncio.create_subprocess_exec(*command, stderr=asyncio.subprocess.PIPE)
    lines, url = deque[str](maxlen=_LINES_KEPT), asyncio.Future[str | None]()

    async def read_log() -> None:
        assert process.stderr
        async for line in process.stderr:
            lines.append(line.decode(errors="replace").rstrip())
            if not url.done() and (found := re.search(r"Serving .* at (http\S+)", lines[-1])):
                url.set_result(found[1])
        if not url.done():
            url.set_result(None)

    reading = asyncio.create_task(read_log())
    try:
        if not (address := await url):
            raise CommandError(f"The server didn't start. {lines[-1] if lines else ''}")
        yield Served(address, process, lines)
    finally:
        if process.returncode is None:
            process.terminate()
        await process.wait()
        reading.cancel()


def cpu_s(pid: int) -> float:
    """Of its living threads, to the nanosecond."""
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def peak_resident_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def children_of(pid: int) -> list[int]:
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for children in lists for child in children.read_text().split()]


def descendants_of(pid: int) -> set[int]:
    """Unlike `children_of`, it is safe while threads and processes come and go."""
    parents = {int(p.name): stat[1] for p in Path("/proc").glob("[0-9]*") if (stat := _stat(p))}
    found, generation = set[int](), {pid}
    while generation := {child for child, up in parents.items() if int(up) in generation} - found:
        found |= generation
    return found


def born_at(pid: int) -> int | None:
    """In clock ticks, which tell a process from a later one with its pid. None once it is dead."""
    stat = _stat(Path(f"/proc/{pid}"))
    return int(stat[19]) if stat and stat[0] != "Z" else None


def own_bytes(pid: int) -> int:
    """Its memory without mapped files, whose pages come and go as the kernel likes."""
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * sum(map(int, re.findall(r"^(?:RssAnon|RssShmem|VmSwap):\s*(\d+)", status, re.M)))


def open_files(pid: int) -> list[int | None]:
    """For each, its inode if it is shared memory."""
    files = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        try:
            is_memory = str(link.readlink()).startswith("/memfd:")
            files.append(link.stat().st_ino if is_memory else None)
        except FileNotFoundError:  # It has just been closed.
            continue
    return files


def _stat(folder: Path) -> list[str]:
    """The fields after the name, from the state on. Empty if the process has gone."""
    try:
        return (folder / "stat").read_text(errors="replace").rpartition(")")[2].split()
    except OSError:
        return []
