"""Compiles a client's schema, or checks a value against it, in a process of its own.

llguidance recurses as deep as a schema leads it, and a stack overflow would end the gateway. And a
schema can be written so that checking a value against it takes for ever.
"""

import json
import re
import resource
import signal
import socket
import threading
import time
from collections import deque
from contextlib import suppress

import msgspec
from llguidance import LLMatcher

from kvferry.gateway.parsers.grammar.output import json_grammar
from kvferry.gateway.parsers.schema import Schema
from kvferry.processes import ChildProcess, follow_parent, start_module
from kvferry.rpc.framing import frame, receive_frame, receive_frames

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

_idle = deque[ChildProcess]()
"""Checker processes to reuse. There are never more of them than threads that check."""


class SchemaCheck:
    """Checks the schemas of one request, which share a time limit."""

    def __init__(self, limit_s: float = _LIMIT_S) -> None:
        self.is_closed = False
        self._left_s = limit_s
        self._too_slow = f"compiling the request's schemas takes over {limit_s:g} s"
        self._checker: ChildProcess | None = None

    def why_unusable(self, schema: Schema) -> str:
        """Returns "" for a usable schema. Like the other methods, it blocks."""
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
        try:
            checker.socket.sendall(frame(msgspec.json.encode((text, schema, self._left_s))))
            why = receive_frame(checker.socket)
        except ConnectionError:
            return self._why_crashed(checker.kill().result())
        finally:
            self._checker = None
            self._left_s -= time.monotonic() - began
        _idle.append(checker)
        return msgspec.json.decode(why, type=str)

    def _why_crashed(self, code: int) -> str:
        for number, why in (_CRASHES | {signal.SIGALRM: self._too_slow}).items():
            if code == -number:
                return why
        raise OSError(f"The process that checks schemas ended with code {code}.")

    def close(self) -> None:
        """Frees a thread that still waits, which would hold up the gateway's exit."""
        self.is_closed, self._left_s = True, 0
        if checker := self._checker:
            checker.send_signal(signal.SIGALRM)


def _take_checker() -> ChildProcess:
    with suppress(IndexError):
        while True:
            if (checker := _idle.pop()).exit_code is None:
                return checker
    return start_module(__name__)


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


def _serve(gateway: socket.socket) -> None:
    with suppress(ConnectionError):
        for call in receive_frames(gateway):
            text, schema, limit_s = msgspec.json.decode(call)
            signal.setitimer(signal.ITIMER_REAL, limit_s)
            why = _why_refused(text) if schema is None else _why_invalid(text, schema)
            signal.setitimer(signal.ITIMER_REAL, 0)
            gateway.sendall(frame(msgspec.json.encode(why)))


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    (thread := threading.Thread(target=_serve, args=[follow_parent()])).start()
    thread.join()
