"""Working with a client's schema in a process of its own.

llguidance recurses as deep as a schema leads it, and a stack overflow would end the gateway. And a
schema can be written so that checking a value against it takes for ever.
"""

import json
import re
import resource
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from contextlib import suppress

import msgspec
from llguidance import LLMatcher

from kvferry.gateway.parsers.grammar.output import json_grammar
from kvferry.gateway.parsers.schema import Schema

_LIMIT_S = 30
_MESSAGE_CHARACTERS = 400
_STACK_BYTES = 4 << 20
"""Half of a usual thread's, so that what passes here can't overflow in an engine."""
_TOO_DEEP = "it has too many properties, or too long a chain of references"
_CRASHES = {
    signal.SIGSEGV: _TOO_DEEP,
    signal.SIGBUS: _TOO_DEEP,
    signal.SIGABRT: "it is too complex to compile",
}

_idle = deque[subprocess.Popen[bytes]]()
"""There are never more than threads that ask. Each ends when its input does."""


class SchemaCheck:
    """Of one request's schemas, which share a time limit."""

    def __init__(self, limit_s: float = _LIMIT_S) -> None:
        self.is_closed = False
        self._left_s = limit_s
        self._too_slow = f"compiling the request's schemas takes over {limit_s:g} s"
        self._checker: subprocess.Popen[bytes] | None = None

    def why_unusable(self, schema: Schema) -> str:
        """Empty if it is usable. Like the other methods, it blocks."""
        return self.why_refused(json_grammar(schema))

    def why_refused(self, grammar: str) -> str:
        return self._run(grammar, None)

    def why_invalid(self, text: str, schema: Schema) -> str:
        return self._run(text, schema)

    def _run(self, text: str, schema: Schema | None) -> str:
        if self._left_s <= 0:
            return self._too_slow
        began = time.monotonic()
        self._checker = checker = _take_checker()
        line = _ask(checker, msgspec.json.encode((text, schema, self._left_s)))
        self._checker = None
        self._left_s -= time.monotonic() - began
        if line:
            _idle.append(checker)
            return msgspec.json.decode(line, type=str)
        checker.communicate()
        for number, why in (_CRASHES | {signal.SIGALRM: self._too_slow}).items():
            if checker.returncode == -number:
                return why
        raise OSError(f"The process that checks schemas ended with code {checker.returncode}.")

    def close(self) -> None:
        """Frees a thread that still waits, which would hold up the gateway's exit."""
        self.is_closed, self._left_s = True, 0
        if checker := self._checker:
            checker.send_signal(signal.SIGALRM)


def _ask(checker: "subprocess.Popen[bytes]", line: bytes) -> bytes:
    assert checker.stdin
    assert checker.stdout
    with suppress(BrokenPipeError):
        checker.stdin.write(line + b"\n")
        checker.stdin.flush()
    return checker.stdout.readline()


def _take_checker() -> "subprocess.Popen[bytes]":
    with suppress(IndexError):
        while (checker := _idle.pop()).poll() is not None:
            checker.communicate()
        return checker
    pipe, command = subprocess.PIPE, [sys.executable, "-P", "-m", __name__]
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)


def _why_refused(grammar: str) -> str:
    # It gives a place in our grammar, and quotes that in the lines after the first.
    problem = LLMatcher.validate_grammar(grammar).partition("\n")[0]
    return re.sub(r"^at \d+\(\d+\): ", "", problem)


def _why_invalid(text: str, schema: Schema) -> str:
    import jsonschema  # slow to import, and few servers need it
    import referencing

    # An empty registry keeps it from fetching references.
    validator = jsonschema.Draft202012Validator(schema, registry=referencing.Registry())
    try:
        error = jsonschema.exceptions.best_match(validator.iter_errors(json.loads(text)))
    except json.JSONDecodeError:
        return "its arguments aren't JSON"
    except (re.error, RecursionError) as problem:
        return f"it can't be checked ({problem})"
    return f"{error.message[:_MESSAGE_CHARACTERS]}, at {error.json_path}" if error else ""


def _check_each_line() -> None:
    with suppress(BrokenPipeError), open(1, "wb", buffering=0) as out:
        for line in sys.stdin.buffer:
            text, schema, limit_s = msgspec.json.decode(line)
            signal.setitimer(signal.ITIMER_REAL, limit_s)
            why = _why_refused(text) if schema is None else _why_invalid(text, schema)
            signal.setitimer(signal.ITIMER_REAL, 0)
            out.write(msgspec.json.encode(why) + b"\n")


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    (thread := threading.Thread(target=_check_each_line)).start()
    thread.join()
