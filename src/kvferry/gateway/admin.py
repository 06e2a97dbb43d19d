"""The routes that operators use."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Protocol

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from kvferry.gateway.access import check_admin_access, parse, read_object
from kvferry.gateway.errors import ApiError, JsonResponse
from kvferry.gateway.gateway import Gateway
from kvferry.gateway.settings import GatewaySettings
from kvferry.protocol.errors import Failure, UsageError
from kvferry.protocol.events import Event


class Fleet(Protocol):
    """What the runtime shows of the instances, and lets an operator do to them."""

    @property
    def policy(self) -> str: ...

    @property
    def queued(self) -> int: ...

    @property
    def events(self) -> Iterable[Event]: ...

    def instances(self) -> list[dict[str, Any]]: ...

    async def add(self, upstream: str) -> dict[str, Any]: ...

    async def drain(self, instance: str, *, restart: bool) -> None: ...


class _MigrateBody(Struct, forbid_unknown_fields=True):
    to: str | None = None


class _AddBody(Struct, forbid_unknown_fields=True):
    upstream: str


class _DrainBody(Struct, forbid_unknown_fields=True):
    restart: bool = False


class AdminRoutes:
    def __init__(self, gateway: Gateway, fleet: Fleet, settings: GatewaySettings) -> None:
        self._gateway = gateway
        self._fleet = fleet
        self._settings = settings

    def routes(self) -> list[Route]:
        return [
            self._route("GET", "/instances", self._instances),
            self._route("POST", "/instances", self._add, status=201),
            self._route("POST", "/instances/{id}/drain", self._drain),
            self._route("GET", "/requests", self._requests),
            self._route("GET", "/requests/{id}", self._request),
            self._route("POST", "/requests/{id}/migrate", self._migrate),
            self._route("POST", "/requests/{id}/cancel", self._cancel),
            self._route("GET", "/events", self._events),
        ]

    def _route(
        self,
        method: str,
        path: str,
        handler: Callable[[Request], Awaitable[Any]],
        status: int = 200,
    ) -> Route:
        async def guarded(http: Request) -> Response:
            check_admin_access(http, self._settings)
            return JsonResponse(await handler(http), status)

        return Route(f"/admin{path}", guarded, methods=[method])

    async def _instances(self, http: Request) -> Any:
        fleet = self._fleet
        return {"policy": fleet.policy, "queued": fleet.queued, "instances": fleet.instances()}

    async def _add(self, http: Request) -> Any:
        body = parse(await read_object(http, self._settings), _AddBody)
        try:
            return await self._fleet.add(body.upstream)
        except UsageError as error:
            raise ApiError(400, str(error), param="upstream") from None

    async def _events(self, http: Request) -> Any:
        return {"events": list(self._fleet.events)}

    async def _requests(self, http: Request) -> Any:
        return {"requests": [self._gateway.summary(id) for id in self._gateway.ledgers.live]}

    async def _request(self, http: Request) -> Any:
        id = http.path_params["id"]
        if not (summary := self._gateway.summary(id)):
            raise ApiError(404, f"There is no request {id!r}, live or recent.", code="not_found")
        return summary

    async def _migrate(self, http: Request) -> Any:
        body = parse(await read_object(http, self._settings), _MigrateBody)
        id = (await self._request(http))["id"]
        choices = self._gateway.live_choices(id) or [id]
        why_not = await asyncio.gather(*(self._gateway.migrate(one, body.to) for one in choices))
        for choice, why in zip(choices, why_not, strict=True):
            if why and (all(why_not) or choice in self._gateway.ledgers.live):
                others = f" {moved} other choices moved." if (moved := why_not.count(None)) else ""
                raise ApiError(
                    409, f"Can't migrate {choice}: {why}.{others}", code="cannot_migrate"
                )
        return self._gateway.summary(id)

    async def _cancel(self, http: Request) -> Any:
        id = http.path_params["id"]
        if not (choices := self._gateway.live_choices(id)):
            raise ApiError(404, f"There is no live request {id!r}.", code="not_found")
        for choice in choices:
            self._gateway.close(choice, Failure("cancelled", "An operator cancelled this request."))
        return self._gateway.summary(id)

    async def _drain(self, http: Request) -> Any:
        body = parse(await read_object(http, self._settings), _DrainBody)
        id = http.path_params["id"]
        if id not in (known := [instance["id"] for instance in self._fleet.instances()]):
            message = f"There is no instance {id!r}. There are: {', '.join(known) or 'none'}."
            raise ApiError(404, message, code="not_found")
        await self._fleet.drain(id, restart=body.restart)
        return {"id": id, "restart": body.restart}
