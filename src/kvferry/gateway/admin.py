"""The routes that operators use. The supervisor answers them, for the whole cluster."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from kvferry.gateway.access import check_admin_access, parse, read_object
from kvferry.gateway.errors import ApiError, JsonResponse
from kvferry.gateway.settings import GatewaySettings
from kvferry.protocol import questions as q
from kvferry.protocol.errors import AnswerError

AskSupervisor = Callable[[q.Question], Awaitable[Any]]

Body = TypeVar("Body")


class _MigrateBody(Struct, forbid_unknown_fields=True):
    to: str | None = None


class _AddBody(Struct, forbid_unknown_fields=True):
    upstream: str


class _DrainBody(Struct, forbid_unknown_fields=True):
    restart: bool = False
    cordon: q.Scope | None = None


class _ScaleBody(Struct, forbid_unknown_fields=True):
    instances: Annotated[int, Meta(gt=0, le=2**31)]


class _NodeBody(Struct, forbid_unknown_fields=True):
    device: str | None = None


class AdminRoutes:
    def __init__(self, ask: AskSupervisor, settings: GatewaySettings) -> None:
        self._ask = ask
        self._settings = settings

    def routes(self) -> list[Route]:
        plain, post = self._plain, self._with_body
        return [
            plain("GET", "/instances", q.ListInstances),
            post("/instances", _AddBody, lambda _, body: q.AddUpstream(body.upstream), status=201),
            post(
                "/instances/{id}/drain",
                _DrainBody,
                lambda id, body: q.DrainInstance(id, body.restart, body.cordon),
            ),
            post("/scale", _ScaleBody, lambda _, body: q.ScaleTo(body.instances), status=202),
            plain("POST", "/restart", q.Restart),
            post("/nodes/{id}/cordon", _NodeBody, lambda id, body: q.Cordon(id, body.device)),
            post("/nodes/{id}/uncordon", _NodeBody, lambda id, body: q.Uncordon(id, body.device)),
            plain("GET", "/requests", q.ListRequests),
            plain("GET", "/requests/{id}", q.ShowRequest),
            post("/requests/{id}/migrate", _MigrateBody, lambda id, b: q.MigrateRequest(id, b.to)),
            plain("POST", "/requests/{id}/cancel", q.CancelRequest),
            plain("GET", "/events", q.ListEvents),
            plain("GET", "/activity", q.ShowActivity),
            Route("/metrics", self._metrics),
        ]

    async def _metrics(self, http: Request) -> Response:
        """It changes nothing and names no request, so like /health it needs no key."""
        text = await self._put(q.ShowMetrics())
        return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")

    async def _put(self, question: q.Question) -> Any:
        try:
            return await self._ask(question)
        except AnswerError as error:
            refusal, message, code, param = error.fields
            raise ApiError(refusal, message, code=code, param=param) from None

    def _plain(self, method: str, path: str, make: Callable[..., q.Question]) -> Route:
        async def read(http: Request) -> q.Question:
            return make(**http.path_params)

        return self._route(method, path, read, 200)

    def _with_body(
        self,
        path: str,
        shape: type[Body],
        make: Callable[[str, Body], q.Question],
        status: int = 200,
    ) -> Route:
        async def read(http: Request) -> q.Question:
            body = parse(await read_object(http, self._settings), shape)
            return make(http.path_params.get("id", ""), body)

        return self._route("POST", path, read, status)

    def _route(
        self, method: str, path: str, read: Callable[[Request], Awaitable[q.Question]], status: int
    ) -> Route:
        async def answer(http: Request) -> Response:
            check_admin_access(http, self._settings)
            return JsonResponse(await self._put(await read(http)), status)

        return Route(f"/admin{path}", answer, methods=[method])
