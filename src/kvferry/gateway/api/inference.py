"""The routes that generate."""

import asyncio
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import TypeVar

import msgspec
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from kvferry.gateway.api import shapes
from kvferry.gateway.api.bodies import ChatBody, TextBody
from kvferry.gateway.api.llumnix import BenchmarkFormat, GenerateBody, GenerateFormat
from kvferry.gateway.api.replies import ChatFormat, Format, OpenAiFormat, TextFormat
from kvferry.gateway.api.reply_writer import Reply
from kvferry.gateway.api.unsupported import UNSUPPORTED_FIELDS, refuse_unsupported
from kvferry.gateway.chat.conversation import Parsing
from kvferry.gateway.chat.schema_check import SchemaCheck
from kvferry.gateway.completion import Completion
from kvferry.gateway.detokenizer import Detokenizer
from kvferry.gateway.executors import Executors
from kvferry.gateway.gateway import Gateway
from kvferry.gateway.http.access import salting_key
from kvferry.gateway.http.body_reader import (
    BodyReader,
    Fields,
    decode_field,
    decode_id_lists,
    parse,
)
from kvferry.gateway.http.connection import HttpConnection
from kvferry.gateway.http.endpoint import Endpoint
from kvferry.gateway.http.errors import ApiError
from kvferry.gateway.input_processor import InputProcessor, check_wanted
from kvferry.gateway.memory import HeldMemory
from kvferry.gateway.output_processor import OutputProcessor, OutputRules
from kvferry.gateway.parsers.builder import StrictCall
from kvferry.gateway.settings import GatewaySettings
from kvferry.gateway.state.attempts import Origin, Request
from kvferry.gateway.state.request_state import RequestState

B = TypeVar("B", bound=ChatBody | TextBody)

_SCHEMA_FIELDS = ("tools", "tool_choice", "response_format")
_MOST_FIELD_BYTES = 1 << 20
_FIELDS: dict[type, Fields] = {
    shape: Fields(UNSUPPORTED_FIELDS.union(shape.__struct_fields__))
    for shape in (ChatBody, TextBody, GenerateBody)
}


class InferenceRoutes:
    def __init__(
        self,
        gateway: Gateway,
        input_processor: InputProcessor,
        bodies: BodyReader,
        settings: GatewaySettings,
    ) -> None:
        self._gateway = gateway
        self._input_processor = input_processor
        self._bodies = bodies
        self._settings = settings
        self._executors = Executors()
        self._memory = HeldMemory(settings.max_held_bytes)

    def endpoints(self) -> list[Endpoint]:
        return [
            Endpoint(
                "POST /v1/chat/completions",
                self._chat,
                "api",
                "Answer a chat.",
                shapes.ChatCompletion,
                body=ChatBody,
                stream=(ChatFormat.stream_type, shapes.ChatChunk),
            ),
            Endpoint(
                "POST /v1/completions",
                self._text,
                "api",
                "Continue a text.",
                shapes.TextCompletion,
                body=TextBody,
                stream=(TextFormat.stream_type, shapes.TextCompletion),
            ),
            Endpoint(
                "POST /generate",
                self._generate,
                "api",
                "Continue a text, in Llumnix's format.",
                shapes.Generated,
                body=GenerateBody,
                stream=(GenerateFormat.stream_type, shapes.Generated),
            ),
            Endpoint(
                "POST /generate_benchmark",
                self._benchmark,
                "api",
                "Continue a text and time each token, in Llumnix's format.",
                shapes.Benchmarked,
                body=GenerateBody,
            ),
            Endpoint("POST /v1/embeddings", self._embeddings, "api"),
        ]

    async def _chat(self, http: HttpRequest) -> Response:
        return await self._complete(http, ChatBody, ChatFormat, _new_id("chatcmpl"))

    async def _text(self, http: HttpRequest) -> Response:
        return await self._complete(http, TextBody, TextFormat, _new_id("cmpl"))

    async def _complete(
        self, http: HttpRequest, shape: type[B], format: type[OpenAiFormat], id: str
    ) -> Response:
        body, completion = await self._accept(http, shape, id)
        name, tokenizer = self._input_processor.served_name, self._input_processor.tokenizer
        return self._reply(completion, format(id, name, body, tokenizer, completion.usage))

    async def _generate(self, http: HttpRequest) -> Response:
        body, completion = await self._accept(http, GenerateBody, _new_id("cmpl"))
        return self._reply(completion, GenerateFormat(body))

    async def _benchmark(self, http: HttpRequest) -> Response:
        id, began_at = _new_id("cmpl"), time.monotonic()
        body, completion = await self._accept(http, GenerateBody, id)
        return self._reply(completion, BenchmarkFormat(id, body, began_at))

    async def _embeddings(self, http: HttpRequest) -> Response:
        raise ApiError(400, "This server generates text. Embeddings aren't supported.")

    def _reply(self, completion: Completion, format: Format) -> Reply:
        return Reply(completion, format, self._memory, self._settings.keep_alive_s)

    async def _accept(self, http: HttpRequest, shape: type[B], id: str) -> tuple[B, Completion]:
        gateway, input_processor = self._gateway, self._input_processor
        arrived_at, reading_began = time.time(), time.monotonic()
        connection, trial, key = HttpConnection.of(http.scope), SchemaCheck(), salting_key(http)

        def finish(body: B) -> tuple[B, list[Request], Parsing, float, int]:
            self._check_open()
            began = time.monotonic()
            requests, parsing = input_processor.requests(
                id, body, gateway.membership.pool_tokens, trial, key
            )
            return body, requests, parsing, began, body.drop_input()

        async with self._bodies.read(http) as data:
            size, parse = len(data), partial(self._parse, data, shape, trial)
            with closing(trial), _until_lost(connection, trial.close):
                prepared = await self._executors.prepare(parse, finish, size)
        body, requests, parsing, began, body_bytes = prepared
        self._check_open()
        tokenizer, is_chat = input_processor.tokenizer, isinstance(body, ChatBody)
        rules = OutputRules(parsing, body.stop_strings, body.hides_reasoning, self._check_calls)

        def make_answer(index: int, state: RequestState) -> OutputProcessor:
            # A text completion continues its prompt, which decides whether it starts with a space.
            detokenizer = Detokenizer(tokenizer, () if is_chat else state.request.prompt)
            return OutputProcessor(index, state, detokenizer, rules)

        trace = http.headers.get("traceparent"), http.headers.get("tracestate")
        origin = Origin(
            arrived_at, reading_began, began - reading_began, time.monotonic() - began, *trace
        )
        return body, Completion(gateway, requests, body.n, make_answer, origin, body_bytes)

    def _check_calls(self, calls: list[StrictCall]) -> asyncio.Future[str]:
        def why_invalid(trial: SchemaCheck) -> str:
            for name, schema, arguments in calls:
                if why := trial.why_invalid(arguments, schema):
                    return f"The model's call to {name} doesn't match its schema: {why}."
            return ""

        async def check() -> str:
            with closing(SchemaCheck()) as trial:
                return await self._executors.check(partial(why_invalid, trial))

        return asyncio.create_task(check())

    def _parse(self, data: bytearray, shape: type[B], trial: SchemaCheck) -> B:
        check_wanted(trial)
        fields = _FIELDS[shape].split(data)
        self._check_sizes(fields)
        id_lists = decode_id_lists(fields["prompt"]) if "prompt" in fields else None
        if id_lists:
            fields["prompt"] = msgspec.Raw(b"[]")
        content = {name: decode_field(raw) for name, raw in fields.items()}
        refuse_unsupported(content, shape)
        body = parse(content, shape)
        if id_lists and isinstance(body, TextBody):
            body.prompt = list(id_lists)
        if (lowest := self._settings.min_priority) is not None and body.priority < lowest:
            message = f"priority is {body.priority}, but can't be below {lowest} (--min-priority)."
            raise ApiError(400, message, param="priority")
        return body

    def _check_sizes(self, fields: dict[str, msgspec.Raw]) -> None:
        sizes = {name: len(fields[name]) for name in _SCHEMA_FIELDS if name in fields}
        if (size := sum(sizes.values())) > (limit := self._settings.max_schema_bytes):
            message = (
                f"{size} bytes of {' and '.join(sizes)} are over {limit} (--max-schema-bytes)."
            )
            raise ApiError(400, message, param=max(sizes, key=sizes.__getitem__))
        for name, raw in fields.items():
            if len(raw) > _MOST_FIELD_BYTES and name not in (*_SCHEMA_FIELDS, "prompt", "messages"):
                raise ApiError(400, f"{name} is over {_MOST_FIELD_BYTES} bytes.", param=name)

    def _check_open(self) -> None:
        if why := self._gateway.closed_because:
            raise ApiError(503, why, code="not_ready")


@contextmanager
def _until_lost(connection: HttpConnection, on_lost: Callable[[], None]) -> Iterator[None]:
    connection.attach(SimpleNamespace(on_lost=on_lost, on_writable=lambda: None))
    try:
        yield
    finally:
        connection.attach(None)


def _new_id(prefix: str) -> str:
    return f"{prefix}-{secrets.token_hex(16)}"
