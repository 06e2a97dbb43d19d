"""The routes that clients use."""

import asyncio
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from kvferry.chat.reading import Reader
from kvferry.gateway.access import check_api_access, parse, read_object
from kvferry.gateway.answer import Answer
from kvferry.gateway.bodies import ChatBody, TextBody, refuse_unsupported
from kvferry.gateway.completion import Completion
from kvferry.gateway.errors import ApiError, JsonResponse
from kvferry.gateway.formats import ChatFormat, TextFormat
from kvferry.gateway.gateway import Gateway
from kvferry.gateway.intake import Intake
from kvferry.gateway.reply import Reply
from kvferry.gateway.settings import GatewaySettings
from kvferry.ledger.ledger import Ledger
from kvferry.ledger.records import Origin
from kvferry.tokenizer.stream import Detokenizer

B = TypeVar("B", ChatBody, TextBody)

_SHORT_BODY_BYTES = 64 << 10


class InferenceRoutes:
    def __init__(self, gateway: Gateway, intake: Intake, settings: GatewaySettings) -> None:
        self._gateway = gateway
        self._intake = intake
        self._long_prompts = ThreadPoolExecutor(1, "tokenizer")
        self._settings = settings
        self._created = int(time.time())

    def routes(self) -> list[Route]:
        return [
            Route("/v1/chat/completions", self._chat, methods=["POST"]),
            Route("/v1/completions", self._text, methods=["POST"]),
            Route("/v1/embeddings", self._embeddings, methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._model),
            Route("/health", self._health),
            Route("/ready", self._ready),
        ]

    async def _chat(self, http: Request) -> Response:
        return await self._complete(http, ChatBody, "chatcmpl")

    async def _text(self, http: Request) -> Response:
        return await self._complete(http, TextBody, "cmpl")

    async def _read(self, http: Request, shape: type[B]) -> B:
        check_api_access(http, self._settings)
        content = await read_object(http, self._settings)
        refuse_unsupported(content, shape)
        return parse(content, shape)

    async def _complete(self, http: Request, shape: type[B], prefix: str) -> Response:
        gateway, intake = self._gateway, self._intake
        arrived_at, reading_began = time.time(), time.monotonic()
        body = await self._read(http, shape)
        self._check_open()
        if (lowest := self._settings.min_priority) is not None and body.priority < lowest:
            message = f"priority is {body.priority}, but can't be below {lowest} (--min-priority)."
            raise ApiError(400, message, param="priority")
        id, began = f"{prefix}-{uuid.uuid4().hex}", time.monotonic()
        # Long prompts take turns on a thread of their own, so that short ones never wait for them.
        is_short = int(http.headers.get("content-length", _SHORT_BODY_BYTES)) < _SHORT_BODY_BYTES
        requests, expected = await asyncio.get_running_loop().run_in_executor(
            None if is_short else self._long_prompts,
            intake.requests,
            id,
            body,
            gateway.directory.pool_tokens,
        )
        self._check_open()
        tokenizer, is_chat = intake.tokenizer, isinstance(body, ChatBody)
        markers = {id: text for text, id in tokenizer.added_tokens(expected.markers).items()}

        def make_answer(index: int, ledger: Ledger) -> Answer:
            # A text completion continues its prompt, which decides whether it starts with a space.
            detokenizer = Detokenizer(tokenizer, () if is_chat else ledger.request.prompt, markers)
            return Answer(index, ledger, detokenizer, body.stop_strings, Reader(expected))

        trace = http.headers.get("traceparent"), http.headers.get("tracestate")
        origin = Origin(
            arrived_at, reading_began, began - reading_began, time.monotonic() - began, *trace
        )
        completion = Completion(gateway, requests, body.n, make_answer, origin)
        format = (ChatFormat if is_chat else TextFormat)(id, intake.served_name, body, tokenizer)
        return Reply(completion, format, self._settings, stream=body.stream)

    async def _embeddings(self, http: Request) -> Response:
        raise ApiError(400, "This server generates text. Embeddings aren't supported.")

    async def _models(self, http: Request) -> Response:
        check_api_access(http, self._settings)
        return JsonResponse({"object": "list", "data": [self._card()]})

    async def _model(self, http: Request) -> Response:
        check_api_access(http, self._settings)
        self._intake.check_model(http.path_params["name"])
        return JsonResponse(self._card())

    async def _health(self, http: Request) -> Response:
        return JsonResponse({"status": "ok"})

    async def _ready(self, http: Request) -> Response:
        self._check_open()
        if not self._gateway.has_an_instance:
            raise ApiError(503, "No instance is ready.", code="not_ready")
        return JsonResponse({"status": "ready"})

    def _check_open(self) -> None:
        if why := self._gateway.closed_because:
            raise ApiError(503, why, code="not_ready")

    def _card(self) -> dict[str, Any]:
        limit = self._intake.max_model_len
        return {
            "id": self._intake.served_name,
            "object": "model",
            "created": self._created,
            "owned_by": "kvferry",
            "max_model_len": min(limit, self._gateway.directory.pool_tokens or limit),
        }
