"""Checks of a Responses stream against the official SDK's types, and against itself."""

import json
from typing import get_args

from openai.types.responses import ResponseStreamEvent

_EVENT_TYPES = {
    get_args(event.model_fields["type"].annotation)[0]: event
    for event in get_args(get_args(ResponseStreamEvent)[0])
}
_CONTENT = {
    "message": ("output_text", "text"),
    "reasoning": ("reasoning_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}


def events_in(data):
    events = []
    for record in data.decode().split("\n\n"):
        if record and not record.startswith(":"):
            name, payload = record.split("\n")
            events.append(event := json.loads(payload.removeprefix("data: ")))
            assert name == f"event: {event['type']}"
    return events


def validate(events):
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    for event in events:
        _EVENT_TYPES[event["type"]].model_validate_json(json.dumps(event), strict=True)


def finished_response(events):
    """The last event's response, which the events before it must spell out in order."""
    validate(events)
    response = events[-1]["response"]
    expected = ["created", "in_progress"]
    for index, item in enumerate(response["output"]):
        expected += _check_item(item, [one for one in events if one.get("output_index") == index])
    expected.append(response["status"])
    assert [event["type"] for event in events] == [f"response.{name}" for name in expected]
    return response


def _check_item(item, events):
    """Returns the types that its events must have."""
    assert events[0]["item"]["status"] == "in_progress"
    assert events[-1]["item"] == item
    assert {event.get("item_id") or event["item"]["id"] for event in events} == {item["id"]}
    inner = []
    if item["type"] in _CONTENT:
        name, field = _CONTENT[item["type"]]
        holder = item["content"][0] if "content" in item else item
        deltas = [event["delta"] for event in events if "delta" in event]
        assert (
            ["".join(deltas)] == [one[field] for one in events if field in one] == [holder[field]]
        )
        inner = [f"{name}.delta"] * len(deltas) + [f"{name}.done"]
        if "content" in item:
            assert events[-2]["part"] == holder
            inner = ["content_part.added", *inner, "content_part.done"]
    return ["output_item.added", *inner, "output_item.done"]
