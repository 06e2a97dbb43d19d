"""Keeps cache salts apart, on a server that has no notion of them."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from kvferry.engines.http import Http
from kvferry.engines.remote.dialects import Json
from kvferry.engines.stream_engine import Job
from kvferry.protocol.block_hashes import BlockHash
from kvferry.protocol.errors import BusyError


@dataclass(frozen=True)
class Reuse:
    fields: Json = field(default_factory=dict)
    """Fields to add to the request's body."""
    most_tokens: int | None = None
    """If the server says that it reused more, they may be another salt's."""

    def check(self, cached_tokens: int) -> None:
        if self.most_tokens is not None and cached_tokens > self.most_tokens:
            raise BusyError("The upstream reused what may be another salt's prompt.")


class SaltGuard:
    """This base class does nothing, and so leaves salts to the server."""

    def __init__(self, http: Http, model: str | None, unsalted: BlockHash) -> None:
        self._http = http
        self._model = model
        self._unsalted = unsalted

    @asynccontextmanager
    async def guarding(self, job: Job) -> AsyncIterator[Reuse]:
        """Wraps one request, and says what that may reuse."""
        yield Reuse()
