"""The routes that operators use. The supervisor answers them, for the whole cluster."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import astuple
from starlette.requests import Request
from starlette.responses import Response

from kvferry.gateway import shapes
from kvferry.gateway.content import BodyReader, decode, parse
from kvferry.gateway.endpoint import Endpoint
from kvferry.gateway.errors import ApiError, JsonResponse
from kvferry.protocol import questions as q
from kvferry.protocol.errors import AnswerError

AskSupervisor = Callable[[q.Question], Awaitable[Any]]


class MigrateBody(Struct, forbid_unknown_fields=True):
    to: str | None = None


class AddBody(Struct, forbid_unknown_fields=True):
    upstream: str


class DrainBody(Struct, forbid_unknown_fields=True):
    restart: bool = False
    cordon: q.Scope | None = None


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
            ask("GET /instances", q.ListInstances, "Show the cluster.", shapes.Cluster),
            ask(
                "POST /instances", q.AddUpstream, "Add an upstream.", shapes.Instance, AddBody, 201
            ),
            ask(
                "POST /instances/{id}/drain",
                q.DrainInstance,
                "Empty an instance's unit, then remove or replace it.",
                shapes.Drained,
                DrainBody,
            ),
            ask("POST /scale", q.ScaleTo, "Set the cluster's size.", shapes.Scaled, ScaleBody, 202),
            ask("POST /restart", q.Restart, "Replace every unit in turn.", shapes.Restarted),
            ask("POST /nodes/{id}/cordon", q.Cordon, "Take it out.", shapes.Cordons, NodeBody),
            ask("POST /nodes/{id}/uncordon", q.Uncordon, "Let it in.", shapes.Cordons, NodeBody),
            ask("GET /requests", q.ListRequests, "List the live requests.", shapes.Requests),
            ask("GET /requests/{id}", q.ShowRequest, "Show a request.", shapes.Request),
            ask(
                "POST /requests/{id}/migrate",
                q.MigrateRequest,
                "Move a running request.",
                shapes.Request,
                MigrateBody,
            ),
            ask("POST /requests/{id}/cancel", q.CancelRequest, "End a request.", shapes.Request),
            ask("GET /events", q.ListEvents, "List recent events.", shapes.Events),
            ask("GET /activity", q.ShowActivity),
            # It changes nothing and names no request, so like /health it needs no key.
            Endpoint("GET /metrics", self._metrics, "anyone", "Prometheus metrics.", "text/plain"),
        ]

    def _endpoint(
        self,
        line: str,
        question: Callable[..., q.Question],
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
            return JsonResponse(await self._put(question(*fields)), status)

        line = line.replace(" /", " /admin/")
        return Endpoint(line, answer, "admin", summary, reply, body=body, status=status)

    async def _metrics(self, http: Request) -> Response:
        text = await self._put(q.ShowMetrics())
        return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")

    async def _put(self, question: q.Question) -> Any:
        try:
            return await self._ask(question)
        except AnswerError as error:
            refusal, message, code, param = error.fields
            raise ApiError(refusal, message, code=code, param=param) from None
