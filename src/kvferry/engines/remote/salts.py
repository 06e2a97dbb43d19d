"""Keeping salts apart on a server that has no notion of them."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from kvferry.engines.http import Http
from kvferry.engines.remote.dialects import Json
from kvferry.engines.stream_engine import Job
from kvferry.protocol.block_hashes import BlockHash


@dataclass(frozen=True)
class Reuse:
    fields: Json = field(default_factory=dict)
    """For the request's body."""
    most_tokens: int | None = None
    """If the server says that it reused more, they may be another salt's."""


class SaltGuard:
    """This one leaves it all to the server."""

    def __init__(self, http: Http, model: str | None, unsalted: BlockHash) -> None:
        self._http = http
        self._model = model
        self._unsalted = unsalted

    @asynccontextmanager
    async def guarding(self, job: Job) -> AsyncIterator[Reuse]:
        """Around one request."""
        yield Reuse()
