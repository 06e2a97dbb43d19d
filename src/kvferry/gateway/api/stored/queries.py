"""The queries and the replies of the routes that read stored responses."""

from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct
from starlette.requests import Request as HttpRequest

from kvferry.gateway.generation_request import Json
from kvferry.gateway.http.errors import ApiError

T = TypeVar("T")


class RetrieveQuery(Struct):
    stream: bool = False
    starting_after: Annotated[int, Meta(ge=-1)] = -1


class ItemsQuery(Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


class ItemList(Struct):
    data: list[Json]
    first_id: str | None
    last_id: str | None
    has_more: bool
    object: Literal["list"] = "list"


class DeletedResponse(Struct):
    id: str
    object: Literal["response"] = "response"
    deleted: bool = True


def parse_query(http: HttpRequest, kind: type[T]) -> T:
    try:
        return msgspec.convert(dict(http.query_params), kind, strict=False)
    except msgspec.ValidationError as error:
        raise ApiError(400, f"The query isn't valid: {error}.") from None


def page_of(items: list[Json], query: ItemsQuery) -> ItemList:
    if query.order == "desc":
        items = items[::-1]
    if query.after:
        # The last with that id, so that paging ends even if a client has repeated one.
        places = {str(item["id"]): index for index, item in enumerate(items)}
        if query.after not in places:
            raise ApiError(400, "after isn't the id of one of these items.", param="after")
        items = items[places[query.after] + 1 :]
    page = items[: query.limit]
    first, last = (page[0]["id"], page[-1]["id"]) if page else (None, None)
    return ItemList(page, first, last, has_more=len(items) > len(page))
