"""An agent's long chat, and how long the gateway takes to place one of its turns."""

import argparse
import inspect
import json
import random
import secrets
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple

import msgspec

from kvferry.bench.gateway.clients import CHAT, MODEL_NAME
from kvferry.cli.api_client import ApiClient

_STEPS = 100
_STEP_TOKENS = 1000
_FIRST_GUESS_LINES = 80
_PATH = {"type": "object", "properties": {"path": {"type": "string"}}}
_TOOL = {"type": "function", "function": {"name": "read", "parameters": _PATH}}


@dataclass(frozen=True)
class TurnCost:
    prompt_tokens: int
    new_tokens: int
    unseen_ms: float
    next_turn_ms: float
    speedup: float


class _Placement(NamedTuple):
    prompt_tokens: int
    ms: float


async def turn_cost(client: ApiClient, pairs: int) -> TurnCost:
    """Place one prompt twice: after its previous turn, and with a salt that makes it unseen."""
    guess = await _place(client, _chat(_FIRST_GUESS_LINES), "guess")
    messages = _chat(round(_FIRST_GUESS_LINES * _STEPS * _STEP_TOKENS / guess.prompt_tokens))
    times = []
    for _ in range(pairs):
        previous = await _place(client, messages[:-2], salt := secrets.token_hex())
        turn = await _place(client, messages, salt)
        unseen = await _place(client, messages, secrets.token_hex())
        times.append((unseen.ms, turn.ms, unseen.ms / turn.ms))
    new_tokens = turn.prompt_tokens - previous.prompt_tokens
    return TurnCost(turn.prompt_tokens, new_tokens, *map(median, zip(*times, strict=True)))


async def _place(client: ApiClient, messages: list[dict[str, Any]], salt: str) -> _Placement:
    """The gateway's own clock counts from the request's head, so reading the body is included."""
    fields = {"model": MODEL_NAME, "tools": [_TOOL], "max_tokens": 1, "cache_salt": salt}
    reply = await client.call(CHAT.route, msgspec.json.encode(fields | {"messages": messages}))
    summary = await client.call(f"/admin/requests/{reply['id']}")
    return _Placement(summary["prompt_tokens"], summary["attempts"][0]["began_ms"])


def _chat(lines_a_step: int) -> list[dict[str, Any]]:
    """In each step the agent calls a tool, and gets lines of real code back."""
    lines, choose = inspect.getsource(argparse).splitlines(), random.Random(0).choices
    messages: list[dict[str, Any]] = [{"role": "user", "content": "Find the bug."}]
    for step in range(_STEPS):
        id, code = f"call_{step}", "\n".join(choose(lines, k=lines_a_step))
        function = {"name": "read", "arguments": json.dumps({"path": f"src/{step}.py"})}
        call = {"id": id, "type": "function", "function": function}
        messages.append({"role": "assistant", "content": "I'll read on.", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": id, "content": code})
    return messages
