"""Serving the routes that generate: the steps from a body to a reply, for every adapter."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, Generic, TypeVar

import msgspec
from starlette.background import BackgroundTask
from starlette.datastructures import Headers
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from kvferry.gateway.api.adapter import Adapter, B, ReplyContext, Route, TokenizerRoute
from kvferry.gateway.api.chat import ChatAdapter
from kvferry.gateway.api.completions import CompletionsAdapter
from kvferry.gateway.api.embeddings import EmbeddingsAdapter
from kvferry.gateway.api.llumnix import GenerateAdapter, GenerateBenchmarkAdapter
from kvferry.gateway.api.messages.adapter import MessagesAdapter
from kvferry.gateway.api.messages.count_tokens import CountTokensRoute
from kvferry.gateway.api.reply_writer import ReplyWriter
from kvferry.gateway.api.tokenization import DetokenizeRoute, TokenizeRoute
from kvferry.gateway.api.unsupported import UNSUPPORTED_FIELDS
from kvferry.gateway.chat.processor import ParserFactory
from kvferry.gateway.chat.schema_check import SchemaCheck
from kvferry.gateway.detokenizer import Detokenizer
from kvferry.gateway.executors import Executors
from kvferry.gateway.generation import Generation, TokenCounts
from kvferry.gateway.generation_request import ChatRequest, Json, TextRequest
from kvferry.gateway.http.access import identity_of
from kvferry.gateway.http.body_reader import (
    BodyReader,
    FieldSplitter,
    decode_field,
    decode_id_lists,
)
from kvferry.gateway.http.connection import HttpConnection
from kvferry.gateway.http.endpoint import Endpoint
from kvferry.gateway.http.errors import ApiError, JsonResponse
from kvferry.gateway.input_processor import check_not_cancelled
from kvferry.gateway.memory_limiter import MemoryLimiter
from kvferry.gateway.models.registry import ChosenModel, ModelRegistry, failed_to_load
from kvferry.gateway.output_processor import OutputProcessor, OutputRules
from kvferry.gateway.parsers.event_builder import StrictCall
from kvferry.gateway.request_host import Gateway
from kvferry.gateway.settings import GatewaySettings
from kvferry.gateway.state.attempts import Origin, Request
from kvferry.gateway.state.request_state import RequestState
from kvferry.gateway.tenants.identity import Identity

A = TypeVar("A", bound=Adapter[Any])
ADAPTERS: tuple[type[Adapter[Any]], ...] = (
    ChatAdapter,
    CompletionsAdapter,
    EmbeddingsAdapter,
    MessagesAdapter,
    GenerateAdapter,
    GenerateBenchmarkAdapter,
)
"""Those without state. `stored/` serves the Responses API, by the same steps."""

_TOKENIZER_ROUTES: tuple[type[TokenizerRoute[Any]], ...] = (
    CountTokensRoute,
    TokenizeRoute,
    DetokenizeRoute,
)
_MOST_FIELD_BYTES = 1 << 20


@dataclass(frozen=True)
class Caller:
    """Who asks, and when. A response that is taken over from another gateway has no `http`."""

    id: str
    identity: Identity
    http: HttpRequest | None = None
    fingerprint: str | None = None
    """Of the version that a response which is taken over began on."""
    arrived_at: float = field(default_factory=time.time)
    began_at: float = field(default_factory=time.monotonic)

    @staticmethod
    def of(adapter: type[Adapter[Any]], http: HttpRequest) -> "Caller":
        return Caller(f"{adapter.id_prefix}{secrets.token_hex(16)}", identity_of(http.scope), http)


@dataclass(frozen=True)
class Prepared(Generic[B]):
    """A request that has been parsed, checked and tokenized."""

    id: str
    body: B
    requests: list[Request]
    parsers: ParserFactory
    origin: Origin
    body_bytes: int
    chosen: ChosenModel


class GenerationRoutes:
    def __init__(
        self,
        gateway: Gateway,
        models: ModelRegistry,
        settings: GatewaySettings,
    ) -> None:
        self._gateway = gateway
        self.models = models
        self.bodies = BodyReader(settings)
        self._settings = settings
        self._executors = Executors()
        self.memory = MemoryLimiter(settings.max_held_bytes)

    def endpoints(self) -> list[Endpoint]:
        return [
            *(endpoint_of(one, partial(self._serve, one)) for one in ADAPTERS),
            *(endpoint_of(one, partial(self._answer, one)) for one in _TOKENIZER_ROUTES),
        ]

    async def _serve(self, adapter: type[Adapter[B]], http: HttpRequest) -> Response:
        caller = Caller.of(adapter, http)
        async with self.bodies.read(http) as data:
            parse = partial(self.parse, data, adapter, adapter.parse)
            return self.reply(adapter, await self.prepare(adapter, caller, parse, len(data)))

    async def _answer(self, route: type[TokenizerRoute[B]], http: HttpRequest) -> Response:
        schema_check, identity = SchemaCheck(), identity_of(http.scope)

        def answer(body: B) -> Response:
            inputs = self.models.resolve(body.model, identity.models).version.inputs
            tokens = inputs.tokens(body, schema_check, identity.salt)
            return JsonResponse(route.answer(body, tokens, inputs))

        async with self.bodies.read(http) as data:
            parse = partial(self.parse, data, route, route.parse)
            with closing(schema_check), _on_disconnect(http, schema_check.close):
                response = await self._executors.prepare(parse, answer, len(data))
        response.background = BackgroundTask(self._charge_unsent, HttpConnection.of(http.scope))
        return response

    async def _charge_unsent(self, connection: HttpConnection) -> None:
        """It is a coroutine so that Starlette runs it on the event loop."""
        self.memory.charge_unsent(connection.writer)

    async def prepare(
        self, adapter: type[Adapter[B]], caller: Caller, parse: Callable[[], B], size: int
    ) -> Prepared[B]:
        """`size` is how many bytes `parse` decodes."""
        http, schema_check = caller.http, SchemaCheck()

        def parse_if_wanted() -> B:
            check_not_cancelled(schema_check)
            return parse()

        tokenize = partial(self._tokenize, adapter, caller, schema_check)
        watch = _on_disconnect(http, schema_check.close) if http else nullcontext()
        with closing(schema_check), watch:
            while True:
                prepared = await self._executors.prepare(parse_if_wanted, tokenize, size)
                # A rollout may have retired the version meanwhile.
                if caller.fingerprint or not self.models.is_superseded(prepared.chosen.version):
                    break
        self._check_open()
        origin = prepared.origin
        origin.tokenize_s = time.monotonic() - origin.began_at - origin.http_s
        return prepared

    def _tokenize(
        self, adapter: type[Adapter[B]], caller: Caller, schema_check: SchemaCheck, body: B
    ) -> Prepared[B]:
        self._check_open()
        id, identity, began_at = caller.id, caller.identity, caller.began_at
        if caller.http:  # One that is taken over has been accepted already.
            self._check_priority(body.priority, identity)
        headers = caller.http.headers if caller.http else Headers()
        trace = headers.get("traceparent"), headers.get("tracestate")
        origin = Origin(caller.arrived_at, began_at, time.monotonic() - began_at, 0.0, *trace)
        chosen = self.models.resolve(
            body.model,
            identity.models,
            is_embedding=body.is_embedding,
            fingerprint=caller.fingerprint,
        )
        version, inputs, tenant = chosen.version, chosen.version.inputs, identity.tenant
        if why := version.status.failure:
            raise failed_to_load(chosen.name, why)
        try:
            made, parsers = inputs.requests(
                id, body, version.pool_tokens, schema_check, identity.salt
            )
        except ApiError as error:
            nothing = partial(TokenCounts, 0, 0, 0)
            context = ReplyContext(id, chosen.name, inputs.tokenizer, began_at, nothing)
            raise adapter(body, context).own_error(error) from None
        pool = version.pool
        requests = [replace(one, pool=pool, adapter=chosen.adapter, tenant=tenant) for one in made]
        return Prepared(id, body, requests, parsers, origin, body.drop_input(), chosen)

    def _check_priority(self, priority: int, identity: Identity) -> None:
        for lowest, setting in (
            (identity.min_priority, "this tenant's min_priority"),
            (self._settings.min_priority, "--min-priority"),
        ):
            if lowest is not None and priority < lowest:
                message = f"priority is {priority}, but can't be below {lowest} ({setting})."
                raise ApiError(400, message, param="priority")

    def reply(self, adapter: type[Adapter[B]], prepared: Prepared[B]) -> Response:
        generation, encoder = self.generation(adapter, prepared)
        return ReplyWriter(generation, encoder, self.memory, self._settings.keep_alive_s)

    def generation(self, adapter: type[A], prepared: Prepared[Any]) -> tuple[Generation, A]:
        body, requests, origin = prepared.body, prepared.requests, prepared.origin
        tokenizer, is_chat = prepared.chosen.version.inputs.tokenizer, isinstance(body, ChatRequest)
        rules = OutputRules(
            prepared.parsers, body.stop_strings, body.hides_reasoning, self._check_calls
        )

        def make_processor(index: int, state: RequestState) -> OutputProcessor:
            # A text completion continues its prompt, which decides whether it starts with a space.
            detokenizer = Detokenizer(tokenizer, () if is_chat else state.request.prompt)
            return OutputProcessor(index, state, detokenizer, rules)

        generation = Generation(
            self._gateway, requests, body, make_processor, origin, prepared.body_bytes
        )
        context = ReplyContext(
            prepared.id,
            prepared.chosen.name,
            tokenizer,
            origin.began_at,
            generation.count_tokens,
            requests[0].sampling,
        )
        return generation, adapter(body, context)

    def _check_calls(self, calls: list[StrictCall]) -> asyncio.Future[str]:
        def why_invalid(schema_check: SchemaCheck) -> str:
            for name, schema, arguments in calls:
                if why := schema_check.why_invalid(arguments, schema):
                    return f"The model's call to {name} doesn't match its schema: {why}."
            return ""

        async def check() -> str:
            with closing(SchemaCheck()) as schema_check:
                return await self._executors.check(partial(why_invalid, schema_check))

        return asyncio.create_task(check())

    def parse(self, data: bytearray, route: type[Route[B]], convert: Callable[[Json], B]) -> B:
        fields = _splitter(route.body_type).split(data)
        self._check_sizes(fields, route)
        prompt = fields.get(route.prompt_field)
        id_lists = None if prompt is None else decode_id_lists(prompt)
        if id_lists:
            fields[route.prompt_field] = msgspec.Raw(b"[]")
        body = convert({name: decode_field(raw) for name, raw in fields.items()})
        if more := route.schema_bytes_in_input(body):
            self._check_sizes(fields, route, input=more)
        if id_lists and isinstance(body, TextRequest):
            body.prompt = list(id_lists)
        return body

    def _check_sizes(
        self, fields: dict[str, msgspec.Raw], route: type[Route[B]], **schema_bytes: int
    ) -> None:
        sizes = {name: len(fields[name]) for name in route.schema_fields if name in fields}
        sizes |= schema_bytes
        if (size := sum(sizes.values())) > (limit := self._settings.max_schema_bytes):
            message = (
                f"{size} bytes of {' and '.join(sizes)} are over {limit} (--max-schema-bytes)."
            )
            raise ApiError(400, message, param=max(sizes, key=sizes.__getitem__))
        for name, raw in fields.items():
            if (
                len(raw) > _MOST_FIELD_BYTES
                and name not in route.schema_fields + route.input_fields
            ):
                raise ApiError(400, f"{name} is over {_MOST_FIELD_BYTES} bytes.", param=name)

    def _check_open(self) -> None:
        if why := self._gateway.closed_because:
            raise ApiError(503, why, code="not_ready")


def endpoint_of(
    route: type[Route[Any]], handler: Callable[[HttpRequest], Awaitable[Response]]
) -> Endpoint:
    return Endpoint(
        route.route,
        handler,
        "api",
        route.summary,
        route.reply_type,
        body=route.body_type,
        stream=(route.stream_media_type, route.chunk_type) if route.chunk_type else None,
    )


@cache
def _splitter(body_type: type[msgspec.Struct]) -> FieldSplitter:
    return FieldSplitter(UNSUPPORTED_FIELDS.union(body_type.__struct_fields__))


@contextmanager
def _on_disconnect(http: HttpRequest, callback: Callable[[], None]) -> Iterator[None]:
    connection = HttpConnection.of(http.scope)
    connection.attach(SimpleNamespace(on_lost=callback, on_writable=lambda: None))
    try:
        yield
    finally:
        connection.attach(None)
