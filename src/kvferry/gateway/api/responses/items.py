"""A request's input as a list of items, in the JSON form in which they are stored."""

from collections.abc import Mapping

from kvferry.gateway.api.responses.ids import input_id
from kvferry.gateway.generation_request import Json
from kvferry.gateway.http.errors import ApiError

_ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "custom_tool_call": "ctc",
}


def type_of(item: Json) -> str:
    """Messages and references may leave their type out."""
    is_reference = "id" in item and "role" not in item and "content" not in item
    return str(item.get("type") or ("item_reference" if is_reference else "message"))


def referenced_items(content: Json) -> list[str]:
    """The ids of the output items that a body refers to. The body hasn't been checked yet."""
    given = content.get("input")
    items = [item for item in given if isinstance(item, dict)] if isinstance(given, list) else []
    return [str(item.get("id")) for item in items if type_of(item) == "item_reference"]


def input_items(given: str | list[Json], referable: Mapping[str, Json]) -> list[Json]:
    if isinstance(given, str):
        return [{"type": "message", "role": "user", "content": given}]
    return [_resolved(item, referable) for item in given]


def listed_items(response_id: str, items: list[Json]) -> list[Json]:
    """Input items as the API lists them: each has an id and a status, and content is in parts."""
    listed = []
    for index, item in enumerate(items):
        kind = type_of(item)
        id = input_id(_ID_PREFIXES.get(kind, "item"), response_id, index)
        given = {name: value for name, value in item.items() if value is not None}
        whole = {"type": kind, "status": "completed"} | given | {"id": item.get("id") or id}
        if kind == "message":
            whole["content"] = _listed_parts(item)
        elif kind == "reasoning":
            whole.setdefault("summary", [])
        listed.append(whole)
    return listed


def _resolved(item: Json, referable: Mapping[str, Json]) -> Json:
    if type_of(item) != "item_reference":
        return item
    if (id := str(item.get("id"))) not in referable:
        message = f"No stored response has the item {id!r}. Send the item itself."
        raise ApiError(404, message, param="input", code="item_not_found")
    return referable[id]


def _listed_parts(message: Json) -> list[Json]:
    content = message["content"]
    parts = [{"text": content}] if isinstance(content, str) else content
    is_output = message["role"] == "assistant"
    shape = {"type": "output_text", "annotations": []} if is_output else {"type": "input_text"}
    return [part if part.get("type") == "refusal" else part | shape for part in parts]
