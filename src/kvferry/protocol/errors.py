"""Errors that say whose fault they are."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from msgspec import Struct

TOO_LONG = "The prompt is too long. This model's maximum context length is {} tokens"
"""LangChain and LiteLLM know this error by its words."""


class UsageError(Exception):
    """The operator's mistake. The message names the cause and the way out."""


@contextmanager
def blaming_input(what: str) -> Iterator[None]:
    """Around a library that reads the operator's files, and may raise anything at a bad one."""
    try:
        yield
    except Exception as error:
        raise UsageError(
            f"{what} ({type(error).__name__}: {' '.join(str(error).split())})"
        ) from error


def first_of(error: BaseException) -> BaseException:
    """The cause, where task groups have wrapped it."""
    return first_of(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


class CommandError(Exception):
    """A command couldn't do its job, through no mistake of the operator's."""


class CallError(Exception):
    """A control call is refused, with the status that it would get over HTTP."""

    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.fields = status, message, code, param


class PeerError(Exception):
    """Another process of the cluster broke the protocol, or doesn't belong to this cluster."""


class EngineError(Exception):
    """An engine is gone, stuck or broke off its work."""


class StrandedError(EngineError):
    """A rank has lost the others, and can take no more steps. Its blocks are still good."""


class RefusalError(EngineError):
    """An engine won't do what it was asked, and asking again won't help."""


class BusyError(EngineError):
    """An engine is alive, but asks to be tried later."""


class Failure(Struct, frozen=True):
    """Why a request ended without its answer."""

    code: Literal[
        "cancelled",
        "crashes_instances",
        "engine_failed",
        "engine_refused",
        "invalid_tool_call",
        "memory_full",
        "queue_full",
        "queue_timeout",
        "rate_limited",
        "shutting_down",
        "too_long",
    ]
    message: str
    retry_after_s: float | None = None

    @property
    def gist(self) -> str:
        """For all but its client. An engine's own words follow a colon, and may quote the text."""
        may_quote = self.code in ("engine_failed", "engine_refused", "invalid_tool_call")
        return self.message.partition(": ")[0] if may_quote else self.message


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
