"""The ids of items and calls. They derive from the response's id, so a replay repeats them."""

import re

RESPONSE_PREFIX = "resp_"

_OUTPUT_ITEM_ID = re.compile(r"(?:msg|rs|fc|ctc|tsc)_([0-9a-f]{32})_\d+")


def output_id(prefix: str, response_id: str, index: int) -> str:
    return f"{prefix}_{response_id.removeprefix(RESPONSE_PREFIX)}_{index}"


def input_id(prefix: str, response_id: str, index: int) -> str:
    return f"{prefix}_{response_id.removeprefix(RESPONSE_PREFIX)}_in{index}"


def response_id_of(item_id: str) -> str | None:
    """The response that has this output item, if the id is one of this server's."""
    match = _OUTPUT_ITEM_ID.fullmatch(item_id)
    return RESPONSE_PREFIX + match[1] if match else None
