"""The routes that say what is served, and whether it can be."""

import time

from starlette.requests import Request
from starlette.responses import Response

from kvferry.gateway import shapes
from kvferry.gateway.endpoint import Endpoint
from kvferry.gateway.errors import ApiError, JsonResponse
from kvferry.gateway.gateway import Gateway
from kvferry.gateway.intake import Intake


class StatusRoutes:
    def __init__(self, gateway: Gateway, intake: Intake) -> None:
        self._gateway = gateway
        self._intake = intake
        self._created = int(time.time())

    def endpoints(self) -> list[Endpoint]:
        return [
            Endpoint("GET /v1/models", self._models, "api", "List the one model.", shapes.Models),
            Endpoint("GET /v1/models/{name:path}", self._model, "api", "Show it.", shapes.Model),
            Endpoint("GET /health", self._health, "anyone", "Whether it lives.", shapes.Status),
            Endpoint("GET /ready", self._ready, "anyone", "Whether it can serve.", shapes.Status),
            Endpoint("GET /is_ready", self._is_ready, "anyone", "Llumnix's form of /ready.", bool),
        ]

    async def _models(self, http: Request) -> Response:
        return JsonResponse({"object": "list", "data": [self._card()]})

    async def _model(self, http: Request) -> Response:
        self._intake.check_model(http.path_params["name"])
        return JsonResponse(self._card())

    async def _health(self, http: Request) -> Response:
        return JsonResponse({"status": "ok"})

    async def _ready(self, http: Request) -> Response:
        if why := self._gateway.unready_because:
            raise ApiError(503, why, code="not_ready")
        return JsonResponse({"status": "ready"})

    async def _is_ready(self, http: Request) -> Response:
        return JsonResponse(not self._gateway.unready_because)

    def _card(self) -> shapes.Model:
        limit = self._intake.max_model_len
        return {
            "id": self._intake.served_name,
            "object": "model",
            "created": self._created,
            "owned_by": "kvferry",
            "max_model_len": min(limit, self._gateway.directory.pool_tokens or limit),
        }
