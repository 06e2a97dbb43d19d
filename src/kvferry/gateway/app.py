"""The web application, in which every error has OpenAI's shape."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from kvferry.gateway.admin import AdminRoutes, AskSupervisor
from kvferry.gateway.dashboard import dashboard_route
from kvferry.gateway.errors import ApiError
from kvferry.gateway.gateway import Gateway
from kvferry.gateway.inference import InferenceRoutes
from kvferry.gateway.intake import Intake
from kvferry.gateway.settings import GatewaySettings


def make_app(
    gateway: Gateway, intake: Intake, ask: AskSupervisor, settings: GatewaySettings
) -> Starlette:
    return Starlette(
        routes=[
            *InferenceRoutes(gateway, intake, settings).routes(),
            *AdminRoutes(ask, settings).routes(),
            dashboard_route(),
        ],
        exception_handlers=dict.fromkeys((ApiError, HTTPException, Exception), _on_error),
    )


async def _on_error(http: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            return error.response()
        case HTTPException():
            message = f"{error.detail}: {http.method} {http.url.path}"
            response = ApiError(error.status_code, message).response()
            response.headers.update(error.headers or {})
            return response
        case _:  # Starlette raises it again afterwards, and the server logs it.
            return ApiError(500, "The server failed. Its log has the cause.").response()
