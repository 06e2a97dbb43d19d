"""What is encoded in the store. If older records no longer fit, raise `FORMAT_VERSION`."""

from array import array
from dataclasses import astuple, replace

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from kvferry.gateway.api.responses.request import ResponsesRequest
from kvferry.gateway.generation_request import Json
from kvferry.gateway.http.errors import ApiError
from kvferry.gateway.response_store.backend import ResponseStore
from kvferry.gateway.state.attempts import Progress, Request
from kvferry.gateway.state.crashes import CrashBudget
from kvferry.gateway.state.request_state import RequestState
from kvferry.protocol.types import Logprobs, SamplingParams

ENTRIES_PER_READ = 64
_EVENT_END = b"\n\n"


class StoredJob(Struct):
    """With the log, this is all that a gateway needs to continue a background response."""

    chat: bytes
    """The request with its whole history, as JSON. The output's parser is made from it."""
    prompt: list[int]
    """It is stored, since a chat template may print today's date."""
    sampling: Json
    """By name, since the order of the fields is no part of this format."""
    adapter: str = ""
    """The digest of the adapter that it began with."""
    model: str = ""
    """The request may have named none, and the default differs among tenants."""

    @staticmethod
    def encode(chat: bytes, request: Request) -> bytes:
        prompt, sampling = list(request.prompt), asdict(request.sampling)
        job = StoredJob(chat, prompt, sampling, _digest(request), request.model)
        return msgspec.msgpack.encode(job)

    @staticmethod
    def decode(data: bytes) -> "StoredJob":
        return msgspec.msgpack.decode(data, type=StoredJob)

    def parse(self) -> ResponsesRequest:
        body = msgspec.json.decode(self.chat, type=ResponsesRequest)
        body.model = self.model or body.model
        return body

    def restore(self, request: Request, id: str, progress: Progress) -> Request:
        if _digest(request) != self.adapter:
            raise ApiError(409, f"It was begun with other weights of {request.model}.")
        fields = msgspec.structs.fields(SamplingParams)
        values = [self.sampling.get(field.name, field.default) for field in fields]
        sampling, prompt = msgspec.convert(values, SamplingParams), array("I", self.prompt)
        return replace(request, id=id, prompt=prompt, sampling=sampling, progress=progress)


def _digest(request: Request) -> str:
    return request.adapter.digest if request.adapter else ""


class LogEntry(Struct):
    """Some tokens of a background response, and the events that they made."""

    next_event: int
    """The sequence number of the event after these."""
    events: list[bytes]
    tokens: list[int] = []
    logprobs: list[Logprobs] = []
    cached_tokens: int = 0
    crashes: tuple[int, ...] = ()
    is_last: bool = False

    @staticmethod
    def of(state: RequestState, tokens: slice, next_event: int, events: list[bytes]) -> "LogEntry":
        output, logprobs = state.output[tokens], state.logprobs[tokens]
        crashes = astuple(state.crashes)
        return LogEntry(next_event, events, output, logprobs, state.cached_tokens, crashes)

    @staticmethod
    def decode(data: bytes) -> "LogEntry":
        return msgspec.msgpack.decode(data, type=LogEntry)

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    def events_from(self, number: int) -> list[bytes]:
        return last_of(self.events, self.next_event - number)


class LogEnd(Struct):
    """How much of a response the store has."""

    entries: int = 0
    events: int = 0
    tokens: int = 0


def read_progress(store: ResponseStore, id: str, owner: str) -> tuple[Progress, LogEnd]:
    progress, end = Progress(), LogEnd()
    while (page := store.read_log(id, owner, end.entries, ENTRIES_PER_READ)) and page.entries:
        for entry in map(LogEntry.decode, page.entries):
            progress.tokens += entry.tokens
            progress.logprobs += entry.logprobs
            progress.cached_tokens = entry.cached_tokens
            progress.crashes = CrashBudget(*entry.crashes)
            end = LogEnd(end.entries + 1, entry.next_event, len(progress.tokens))
    return progress, end


def split_events(stream: bytes) -> list[bytes]:
    return [event + _EVENT_END for event in stream.split(_EVENT_END)[:-1]]


def last_of(events: list[bytes], count: int) -> list[bytes]:
    return events[-count:] if count > 0 else []


def cancelled(snapshot: bytes) -> bytes:
    return with_fields(snapshot, status="cancelled")


def failed(snapshot: bytes, why: str) -> bytes:
    return with_fields(snapshot, status="failed", error={"code": "server_error", "message": why})


def with_fields(snapshot: bytes, **changes: object) -> bytes:
    return msgspec.json.encode(msgspec.json.decode(snapshot, type=dict[str, msgspec.Raw]) | changes)


class SnapshotHead(Struct):
    status: str
    background: bool

    @staticmethod
    def decode(snapshot: bytes) -> "SnapshotHead":
        return msgspec.json.decode(snapshot, type=SnapshotHead)
