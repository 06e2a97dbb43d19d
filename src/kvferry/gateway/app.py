"""The web application, in which every error has OpenAI's shape."""

from functools import cache

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response

from kvferry.gateway.admin import AdminRoutes, AskSupervisor
from kvferry.gateway.content import BodyReader
from kvferry.gateway.dashboard import dashboard_endpoint
from kvferry.gateway.endpoint import Endpoint
from kvferry.gateway.errors import ApiError, JsonResponse
from kvferry.gateway.gateway import Gateway
from kvferry.gateway.inference import InferenceRoutes
from kvferry.gateway.intake import Intake
from kvferry.gateway.openapi import document
from kvferry.gateway.settings import GatewaySettings
from kvferry.gateway.status import StatusRoutes


def make_app(
    gateway: Gateway, intake: Intake, ask: AskSupervisor, settings: GatewaySettings
) -> Starlette:
    bodies = BodyReader(settings)
    describe = cache(lambda: document(endpoints, settings, intake.served_name))

    async def openapi(http: Request) -> Response:
        return JsonResponse(describe())

    endpoints: list[Endpoint] = [
        *InferenceRoutes(gateway, intake, bodies, settings).endpoints(),
        *StatusRoutes(gateway, intake).endpoints(),
        *AdminRoutes(ask, bodies).endpoints(),
        dashboard_endpoint(),
        Endpoint("GET /openapi.json", openapi, "anyone"),
    ]
    cors = Middleware(
        CORSMiddleware,
        allow_origins=settings.allowed_origins,
        allow_methods=["*"],
        allow_headers=["*"],
    )
    return Starlette(
        routes=[endpoint.route(settings) for endpoint in endpoints],
        middleware=[cors] if settings.allowed_origins else [],
        exception_handlers=dict.fromkeys((ApiError, HTTPException, Exception), _on_error),
    )


async def _on_error(http: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            return error.response()
        case HTTPException():
            message = f"{error.detail}: {http.method} {http.scope['path']}"
            response = ApiError(error.status_code, message).response()
            response.headers.update(error.headers or {})
            return response
        case _:  # Starlette raises it again afterwards, and the server logs it.
            return ApiError(500, "The server failed. Its log has the cause.").response()
