"""The routes that operators use. The supervisor answers them, for the whole cluster."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import astuple
from starlette.requests import Request
from starlette.responses import Response

from kvferry.gateway.http.body_reader import BodyReader, decode, parse
from kvferry.gateway.http.endpoint import Endpoint
from kvferry.gateway.http.errors import ApiError, JsonResponse
from kvferry.protocol import admin, control
from kvferry.protocol.errors import CallError

AskSupervisor = Callable[[control.Call], Awaitable[Any]]


class MigrateBody(Struct, forbid_unknown_fields=True):
    to: str | None = None


class AddBody(Struct, forbid_unknown_fields=True):
    upstream: str


class DrainBody(Struct, forbid_unknown_fields=True):
    restart: bool = False
    cordon: control.Scope | None = None


class ScaleBody(Struct, forbid_unknown_fields=True):
    instances: Annotated[int, Meta(gt=0, le=10_000)]


class NodeBody(Struct, forbid_unknown_fields=True):
    device: str | None = None


class AdminRoutes:
    def __init__(self, ask: AskSupervisor, bodies: BodyReader) -> None:
        self._ask = ask
        self._bodies = bodies

    def endpoints(self) -> list[Endpoint]:
        ask = self._endpoint
        return [
            ask("GET /instances", control.ListInstances, "Show the cluster.", admin.ClusterStatus),
            ask(
                "POST /instances",
                control.AddUpstream,
                "Add an upstream.",
                admin.InstanceStatus,
                AddBody,
                201,
            ),
            ask(
                "POST /instances/{id}/drain",
                control.DrainInstance,
                "Empty an instance's unit, then remove or replace it.",
                admin.DrainResult,
                DrainBody,
            ),
            ask(
                "POST /scale",
                control.ScaleTo,
                "Set the cluster's size.",
                admin.ScaleResult,
                ScaleBody,
                202,
            ),
            ask(
                "POST /restart",
                control.Restart,
                "Replace every unit in turn.",
                admin.RestartResult,
            ),
            ask("POST /nodes/{id}/cordon", control.Cordon, "Take it out.", admin.Cordons, NodeBody),
            ask(
                "POST /nodes/{id}/uncordon",
                control.Uncordon,
                "Let it in.",
                admin.Cordons,
                NodeBody,
            ),
            ask(
                "GET /requests", control.ListRequests, "List the live requests.", admin.RequestList
            ),
            ask("GET /requests/{id}", control.ShowRequest, "Show a request.", admin.RequestSummary),
            ask(
                "POST /requests/{id}/migrate",
                control.MigrateRequest,
                "Move a running request.",
                admin.RequestSummary,
                MigrateBody,
            ),
            ask(
                "POST /requests/{id}/cancel",
                control.CancelRequest,
                "End a request.",
                admin.RequestSummary,
            ),
            ask("GET /events", control.ListEvents, "List recent events.", admin.EventList),
            ask("GET /activity", control.ShowActivity),
            # It changes nothing and names no request, so like /health it needs no key.
            Endpoint("GET /metrics", self._metrics, "anyone", "Prometheus metrics.", "text/plain"),
        ]

    def _endpoint(
        self,
        line: str,
        call: Callable[..., control.Call],
        summary: str | None = None,
        reply: Any = None,
        body: type[Struct] | None = None,
        status: int = 200,
    ) -> Endpoint:
        """The question's fields are the path's, and then the body's."""

        async def answer(http: Request) -> Response:
            fields = [*http.path_params.values()]
            if body:
                async with self._bodies.read(http) as data:
                    fields += astuple(parse(decode(data), body))
            return JsonResponse(await self._put(call(*fields)), status)

        line = line.replace(" /", " /admin/")
        return Endpoint(line, answer, "admin", summary, reply, body=body, status=status)

    async def _metrics(self, http: Request) -> Response:
        text = await self._put(control.ShowMetrics())
        return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")

    async def _put(self, call: control.Call) -> Any:
        try:
            return await self._ask(call)
        except CallError as error:
            refusal, message, code, param = error.fields
            raise ApiError(refusal, message, code=code, param=param) from None
