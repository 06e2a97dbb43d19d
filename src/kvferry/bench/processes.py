"""What processes use of the machine, read from /proc. Linux only."""

import re
import sys
from pathlib import Path

from kvferry.protocol.errors import UsageError


def require_linux(what: str) -> None:
    if sys.platform != "linux":
        raise UsageError(f"{what} measures processes through /proc, so it needs Linux.")


def cpu_s(pid: int) -> float:
    """The CPU time of the process's living threads, to the nanosecond."""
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


def start_ticks(pid: int) -> int | None:
    """The start time, which tells a process from a later one with its pid. None if it is dead."""
    stat = _stat(Path(f"/proc/{pid}"))
    return int(stat[19]) if stat and stat[0] != "Z" else None


def own_bytes(pid: int) -> int:
    """The process's memory without mapped files, whose pages come and go as the kernel likes."""
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * sum(map(int, re.findall(r"^(?:RssAnon|RssShmem|VmSwap):\s*(\d+)", status, re.M)))


def thread_count(pid: int) -> int:
    return len(list(Path(f"/proc/{pid}/task").iterdir()))


def open_files(pid: int) -> list[int | None]:
    """For each open file, its inode if it is shared memory, and otherwise None."""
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
