"""Runs a command, and ends all of its processes when it ends, or when standard input closes.

This is a process of its own so that it outlives an instance that is killed. SIGKILL comes last,
since it would also take the helper with which Python removes their shared memory.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

_GRACE_S = 5.0
_POLL_S = 0.05


def keep(command: list[str]) -> int:
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0)
    following = threading.Thread(target=sys.stdin.buffer.read, daemon=True)
    following.start()
    while following.is_alive() and child.poll() is None:
        following.join(_POLL_S)
    with suppress(ProcessLookupError, PermissionError):  # macOS says the latter of zombies
        os.killpg(child.pid, signal.SIGTERM)
        deadline = time.monotonic() + _GRACE_S
        while time.monotonic() < deadline:
            child.poll()
            os.killpg(child.pid, signal.SIGCONT)
            time.sleep(_POLL_S)
        os.killpg(child.pid, signal.SIGKILL)
    code = child.wait()
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    os._exit(keep(sys.argv[1:]))
