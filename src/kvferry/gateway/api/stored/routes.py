"""The routes under /v1/responses."""

import asyncio
from dataclasses import dataclass
from functools import partial

from msgspec.json import encode
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from kvferry.gateway.api.responses.adapter import ResponsesAdapter
from kvferry.gateway.api.responses.items import listed_items
from kvferry.gateway.api.responses.output import ResponseObject
from kvferry.gateway.api.responses.request import ResponsesRequest
from kvferry.gateway.api.serving import Caller, GenerationRoutes, Prepared, endpoint_of
from kvferry.gateway.api.stored.background import BackgroundResponse
from kvferry.gateway.api.stored.event_stream import LogReader, StoredEventStream, not_found
from kvferry.gateway.api.stored.foreground import StoredReplyWriter
from kvferry.gateway.api.stored.history import (
    History,
    NeedsHistoryError,
    items_of,
    previous_not_found,
    without_files,
)
from kvferry.gateway.api.stored.holder import LeaseHolder
from kvferry.gateway.api.stored.owners import Owners
from kvferry.gateway.api.stored.queries import (
    DeletedResponse,
    ItemList,
    ItemsQuery,
    RetrieveQuery,
    page_of,
    parse_query,
)
from kvferry.gateway.api.stored.records import (
    LogEnd,
    SnapshotHead,
    StoredJob,
    cancelled,
    with_fields,
)
from kvferry.gateway.generation_request import Json
from kvferry.gateway.http.access import identity_of
from kvferry.gateway.http.endpoint import Endpoint
from kvferry.gateway.http.errors import ApiError, JsonResponse
from kvferry.gateway.request_host import Gateway
from kvferry.gateway.response_store.backend import FIRST_EPOCH, NewResponse, ResponseStore
from kvferry.gateway.response_store.client import ResponseStoreClient
from kvferry.gateway.settings import GatewaySettings
from kvferry.gateway.tenants.keys import ApiKeys

_NEEDS_SHARED_STORE = (
    "{} needs a store that all gateways share, as the next call may reach another. "
    "Start each with the same --response-store."
)


@dataclass
class _Input:
    """Converts a body, and keeps what is to be stored of it, which tokenizing would free."""

    shares_store: bool
    history: History | None = None
    items: bytes = b""
    chat: bytes = b""

    def convert(self, content: Json) -> ResponsesRequest:
        for field in () if self.shares_store else ("previous_response_id", "background"):
            if isinstance(content, dict) and content.get(field):
                raise ApiError(400, _NEEDS_SHARED_STORE.format(field), param=field)
        if self.history is None:
            NeedsHistoryError.check(content)
        history = self.history or History()
        body = ResponsesAdapter.parse(content, history.items(), history.referable(content))
        if body.options.background and not body.options.store:
            raise ApiError(400, "A background response needs store to be true.", param="store")
        self.items, body.items = encode(list(map(without_files, body.items))), []
        self.chat = encode(body) if body.options.background else b""
        return body


class ResponseRoutes:
    def __init__(
        self,
        gateway: Gateway,
        serving: GenerationRoutes,
        store: ResponseStoreClient,
        keys: ApiKeys,
        settings: GatewaySettings,
        lease_s: float,
        *,
        shares_store: bool = True,
    ) -> None:
        self._gateway = gateway
        self._serving = serving
        self._store = store
        self._shares_store = shares_store
        self._settings = settings
        self._owners = Owners(keys)
        self.holder = LeaseHolder(gateway, serving, store, self._owners, lease_s)

    def endpoints(self) -> list[Endpoint]:
        routes = (
            (
                "GET /v1/responses/{id}",
                self._retrieve,
                "Get a stored response, or with ?stream=true&starting_after=N its events.",
                ResponseObject,
            ),
            ("DELETE /v1/responses/{id}", self._delete, "Delete a response.", DeletedResponse),
            (
                "POST /v1/responses/{id}/cancel",
                self._cancel,
                "Cancel a background response.",
                ResponseObject,
            ),
            (
                "GET /v1/responses/{id}/input_items",
                self._input_items,
                "List the items that a response was made from.",
                ItemList,
            ),
        )
        return [
            endpoint_of(ResponsesAdapter, self._create),
            *(Endpoint(route, run, "api", summary, reply) for route, run, summary, reply in routes),
        ]

    async def _create(self, http: HttpRequest) -> Response:
        serving, caller = self._serving, Caller.of(ResponsesAdapter, http)
        async with serving.bodies.read(http) as data:
            given = _Input(self._shares_store)
            parse = partial(serving.parse, data, ResponsesAdapter, given.convert)
            prepare = partial(serving.prepare, ResponsesAdapter, caller, parse)
            try:
                prepared = await prepare(len(data))
            except NeedsHistoryError as needs:
                room = self._settings.max_body_bytes - len(data)
                needs.__traceback__ = None  # It refers to this frame, which would keep the history.
                load = partial(needs.load, await self._owners.of(caller.identity), room)
                given.history = await self._store.call(load)
                with serving.bodies.holding(given.history.size):
                    prepared = await prepare(len(data) + given.history.size)
                given.history = None
            if not prepared.body.options.store:
                return serving.reply(ResponsesAdapter, prepared)
            owner = await self._owners.of(caller.identity)
            return await self._create_stored(prepared, given, owner)

    async def _create_stored(
        self, prepared: Prepared[ResponsesRequest], given: _Input, owner: str
    ) -> Response:
        options, memory, id = prepared.body.options, self._serving.memory, prepared.id
        generation, adapter = self._serving.generation(ResponsesAdapter, prepared)
        snapshot = encode(adapter.response("queued" if options.background else None))
        parent = options.previous_response_id or ""

        def create(store: ResponseStore) -> bool:
            job = given.chat and StoredJob.encode(given.chat, prepared.requests[0])
            fingerprint = prepared.chosen.version.pool.fingerprint
            return store.create(
                NewResponse(id, owner, fingerprint, parent, given.items, snapshot, job)
            )

        memory.admit(generation)
        try:
            if not await self._store.call(create):
                raise previous_not_found(parent)
        except BaseException:
            memory.release(generation)
            raise
        if not options.background:
            memory.release(generation)  # The reply charges it.
            return StoredReplyWriter(
                *(generation, adapter, memory, self._settings.keep_alive_s),
                id=id,
                owner=owner,
                store=self._store,
                holder=self.holder,
            )
        response = BackgroundResponse(id, FIRST_EPOCH, generation, adapter, self._store, LogEnd())
        task = self.holder.start(id, FIRST_EPOCH, snapshot, response.run)
        task.add_done_callback(lambda _: memory.release(generation))
        return self._events(id, owner, -1) if adapter.is_stream else _json(snapshot)

    async def _retrieve(self, http: HttpRequest) -> Response:
        query, (id, owner) = parse_query(http, RetrieveQuery), await self._target(http)
        if not (found := await self._store.call(lambda store: store.get(id, owner))):
            raise not_found(id)
        if not query.stream:
            has_tokens = found.is_running and found.entries > 1
            snapshot = found.snapshot
            return _json(with_fields(snapshot, status="in_progress") if has_tokens else snapshot)
        if not SnapshotHead.decode(found.snapshot).background:
            raise ApiError(400, "Only a background response can be streamed again.", param="stream")
        return self._events(id, owner, query.starting_after)

    async def _delete(self, http: HttpRequest) -> Response:
        id, owner = await self._target(http)
        if not await self._store.call(lambda store: store.delete(id, owner)):
            raise not_found(id)
        await self.holder.stop(id)
        return JsonResponse(DeletedResponse(id))

    async def _cancel(self, http: HttpRequest) -> Response:
        id, owner = await self._target(http)

        def cancel(store: ResponseStore) -> bytes:
            """Once it has ended in the store, its holder's writes are refused."""
            while found := store.get(id, owner):
                if not SnapshotHead.decode(found.snapshot).background:
                    raise ApiError(400, "Only a background response can be cancelled.")
                if not found.is_running:
                    return found.snapshot
                store.finish(id, found.epoch, cancelled(found.snapshot), b"", b"")
            raise not_found(id)

        snapshot = await self._store.call(cancel)
        await self.holder.stop(id)
        return _json(snapshot)

    async def _input_items(self, http: HttpRequest) -> Response:
        query, (id, owner) = parse_query(http, ItemsQuery), await self._target(http)
        if not (turns := await self._store.call(lambda store: store.conversation(id, owner))):
            raise not_found(id)
        turns[-1] = turns[-1]._replace(output=b"")

        def page() -> bytes:
            return encode(page_of(listed_items(id, list(items_of(turns))), query))

        with self._serving.bodies.holding(sum(len(part) for turn in turns for part in turn)):
            return _json(await asyncio.to_thread(page))

    async def _target(self, http: HttpRequest) -> tuple[str, str]:
        return http.path_params["id"], await self._owners.of(identity_of(http.scope))

    def _events(self, id: str, owner: str, starting_after: int) -> Response:
        def must_leave() -> bool:
            return self._gateway.is_closing and not self.holder.runs(id)

        reader = LogReader(id, owner, starting_after)
        return StoredEventStream(reader, self._store, must_leave, self._settings.keep_alive_s)


def _json(content: bytes) -> Response:
    return Response(content, media_type=JsonResponse.media_type)
