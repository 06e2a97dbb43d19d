"""The stored items that a request refers to, by `previous_response_id` or by their own ids."""

from collections.abc import Iterator, Set
from dataclasses import dataclass, field

import msgspec
from msgspec import Struct

from kvferry.gateway.api.responses.ids import response_id_of
from kvferry.gateway.api.responses.items import referenced_items, type_of
from kvferry.gateway.generation_request import Json
from kvferry.gateway.http.errors import ApiError
from kvferry.gateway.response_store.backend import ResponseStore, Turn

_OUTPUTS_WITH_FILES = ("function_call_output", "custom_tool_call_output", "computer_call_output")
_FILE_FIELDS = ("image_url", "file_data")


class _Snapshot(Struct):
    output: list[Json]


@dataclass
class History:
    turns: list[Turn] = field(default_factory=list)
    snapshots: list[bytes] = field(default_factory=list)
    size: int = 0
    room: int = 0
    """How many more bytes the request may stand for."""

    def items(self) -> list[Json]:
        return list(items_of(self.turns))

    def referable(self, content: Json) -> dict[str, Json]:
        outputs = (msgspec.json.decode(one, type=_Snapshot).output for one in self.snapshots)
        by_id = {item["id"]: item for output in outputs for item in output}
        # A small body may refer to one large item many times.
        sizes = {id: len(msgspec.json.encode(item)) for id, item in by_id.items()}
        _check_room(sum(sizes.get(id, 0) for id in referenced_items(content)), self.room)
        return by_id


class NeedsHistoryError(Exception):
    """Parsing stops with this, since the threads that parse mustn't wait for the store."""

    def __init__(self, previous: str | None, referenced: Set[str]) -> None:
        self._previous = previous
        self._referenced = referenced

    @classmethod
    def check(cls, content: Json) -> None:
        given = content.get("previous_response_id")
        previous = given if isinstance(given, str) else None
        referenced = set(filter(None, map(response_id_of, referenced_items(content))))
        if referenced or previous:
            raise cls(previous, referenced)

    def load(self, owner: str, room: int, store: ResponseStore) -> History:
        history = History(room=room)
        if id := self._previous:
            if (found := store.get(id, owner)) and found.is_running:
                message = f"The response {id!r} is still in progress. Wait for it, or cancel it."
                raise ApiError(400, message, param="previous_response_id")
            if not (turns := store.conversation(id, owner)):
                raise previous_not_found(id)
            history.turns, history.size = turns, sum(len(part) for turn in turns for part in turn)
            _check_room(history.size, room)
            history.room -= history.size
        for id in self._referenced:
            if found := store.get(id, owner):
                history.snapshots.append(found.snapshot)
                history.size += len(found.snapshot)
                _check_room(history.size, room)
        return history


def without_files(item: Json) -> Json:
    """The model never sees a tool's screenshots, and they would soon outgrow every limit."""

    def emptied(part: object) -> object:
        if not isinstance(part, dict):
            return part
        return {name: value for name, value in part.items() if name not in _FILE_FIELDS}

    if type_of(item) not in _OUTPUTS_WITH_FILES or "output" not in item:
        return item
    output = item["output"]
    is_list = isinstance(output, list)
    return item | {"output": list(map(emptied, output)) if is_list else emptied(output)}


def items_of(turns: list[Turn]) -> Iterator[Json]:
    for part in (part for turn in turns for part in turn if part):
        yield from msgspec.json.decode(part)


def previous_not_found(id: str) -> ApiError:
    message = (
        f"The previous response {id[:100]!r} isn't stored. It may have expired or been deleted."
    )
    return ApiError(400, message, param="previous_response_id", code="previous_response_not_found")


def _check_room(size: int, room: int) -> None:
    if size > room:
        message = "With the stored items that it refers to, the body is over --max-body-bytes."
        raise ApiError(400, message, param="input", code="context_length_exceeded")
