"""Trying a client's schema in a process of its own.

llguidance recurses as deep as a schema leads it, and a stack overflow would end the gateway.
"""

import resource
import signal
import subprocess
import sys
import threading
from collections import deque
from contextlib import suppress

import msgspec

from kvferry.chat.grammar import Schema, why_unusable

_LIMIT_S = 30
_STACK_BYTES = 4 << 20
"""Half of a usual thread's, so that what passes here can't overflow in an engine."""
_TOO_DEEP = "it has too many properties, or too long a chain of references"
_ENDINGS = {
    signal.SIGALRM: f"compiling it takes over {_LIMIT_S} s",
    signal.SIGSEGV: _TOO_DEEP,
    signal.SIGBUS: _TOO_DEEP,
    signal.SIGABRT: "it is too complex to compile",
}

_idle = deque[subprocess.Popen[bytes]]()
"""There are never more than threads that ask. Each ends when its input does."""


def try_schema(schema: Schema) -> str:
    """Why it is unusable, or empty. It blocks, and any thread may call it."""
    checker = _take_checker()
    assert checker.stdin
    assert checker.stdout
    with suppress(BrokenPipeError):
        checker.stdin.write(msgspec.json.encode(schema) + b"\n")
        checker.stdin.flush()
    if line := checker.stdout.readline():
        _idle.append(checker)
        return msgspec.json.decode(line, type=str)
    checker.communicate()
    for number, why in _ENDINGS.items():
        if checker.returncode == -number:
            return why
    raise OSError(f"The process that checks schemas ended with code {checker.returncode}.")


def _take_checker() -> "subprocess.Popen[bytes]":
    with suppress(IndexError):
        while (checker := _idle.pop()).poll() is not None:
            checker.communicate()
        return checker
    pipe, command = subprocess.PIPE, [sys.executable, "-P", "-m", __name__]
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)


def _check_each_line() -> None:
    with suppress(BrokenPipeError), open(1, "wb", buffering=0) as out:
        for line in sys.stdin.buffer:
            signal.alarm(_LIMIT_S)
            why = why_unusable(msgspec.json.decode(line))
            signal.alarm(0)
            out.write(msgspec.json.encode(why) + b"\n")


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    (thread := threading.Thread(target=_check_each_line)).start()
    thread.join()
