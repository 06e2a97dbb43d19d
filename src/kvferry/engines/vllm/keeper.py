"""Runs a command, and ends all of its processes when it ends, or when standard input closes.

This is a process of its own so that it outlives an instance that is killed. SIGKILL comes last,
since it would also take the helper with which Python removes their shared memory.
"""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

_GRACE_S = 5.0
_POLL_S = 0.05


def keep(command: list[str]) -> int:
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0)
    following = threading.Thread(target=sys.stdin.buffer.read, daemon=True)
    following.start()
    while following.is_alive() and child.poll() is None:
        following.join(_POLL_S)
    leftovers = _ranks_memory(child.pid)
    with suppress(ProcessLookupError, PermissionError):  # macOS says the latter of zombies
        os.killpg(child.pid, signal.SIGTERM)
        deadline = time.monotonic() + _GRACE_S
        while time.monotonic() < deadline:
            child.poll()
            os.killpg(child.pid, signal.SIGCONT)
            time.sleep(_POLL_S)
        os.killpg(child.pid, signal.SIGKILL)
    for file in leftovers:
        Path(file).unlink(missing_ok=True)
    code = child.wait()
    return code if code >= 0 else 128 - code


def _ranks_memory(group: int) -> set[str]:
    """On a CPU, ranks talk through shared memory that nothing removes when they get a signal."""
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if os.getpgid(int(process.name)) == group:
                maps = (process / "maps").read_text(errors="replace")
                found.update(re.findall(r"/dev/shm/vllm_dist_\S+", maps))
    return found


if __name__ == "__main__":
    os._exit(keep(sys.argv[1:]))
