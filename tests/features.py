"""Every sampling feature, crossed with every disturbance, on SmolLM2."""

import json
from collections import defaultdict

import jsonschema
import pytest

from tests.harness.server import wait_for
from tests.models import SEEDED

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 20},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/port"}, "minItems": 8, "maxItems": 8},
        "late": {"type": "boolean"},
    },
    "$defs": {"port": {"enum": ["Zürich", "Dover Harbour", "渡し場"]}},
    "required": ["name", "stops", "late"],
    "additionalProperties": False,
}
SLOW_SCHEMA = {
    "allOf": [
        {"anyOf": [{"type": "object", "properties": {f"{k}{n}": {"type": "string"}}} for k in "ab"]}
        for n in range(10)
    ]
}
TOOLS = [{"type": "function", "function": {"name": "plan_route", "parameters": SCHEMA}}]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Plan a ferry."}]
LOOP = "one two three one two three one two"

TEXT = {"prompt": LOOP, "max_tokens": 56, "ignore_eos": True, "temperature": 0}
FORMED = {"messages": CHAT, "max_tokens": 200, **SEEDED}
FEATURES = {
    "plain": TEXT,
    "n": TEXT | SEEDED | {"prompt": "The ferry", "n": 2},
    "prompts": TEXT | {"prompt": ["A ferry", "The harbour"]},
    "repetition_penalty": TEXT | {"repetition_penalty": 1.8},
    "presence_penalty": TEXT | {"prompt": "A ferry", "presence_penalty": 2},
    "frequency_penalty": TEXT | {"frequency_penalty": 1.5},
    "logit_bias": TEXT | {"logit_bias": {"582": -100, "827": 2}},
    "logprobs": TEXT | SEEDED | {"logprobs": 2},
    "min_tokens": TEXT | {"min_tokens": 50, "stop_token_ids": [582]},
    "json_schema": FORMED
    | {"response_format": {"type": "json_schema", "json_schema": {"name": "r", "schema": SCHEMA}}},
    "tools": FORMED | {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
}


class Choice:
    def __init__(self):
        self.tokens, self.logprobs, self.text, self.arguments, self.finish = [], [], "", "", None

    def take(self, part):
        delta = part.get("delta", {})
        self.tokens += part["token_ids"]
        self.text += part.get("text") or delta.get("content") or ""
        self.arguments += "".join(c["function"]["arguments"] for c in delta.get("tool_calls", ()))
        self.logprobs += (part["logprobs"] or {}).get("token_logprobs", ())
        self.finish = part["finish_reason"]


class Call:
    """A streamed completion of any kind, read in the background."""

    def __init__(self, server, body):
        self.choices, self.id, self._server = defaultdict(Choice), None, server
        prompts = body.get("prompt")
        self.count = body.get("n", 1) * (len(prompts) if isinstance(prompts, list) else 1)
        self.reading = server.in_background(self._read, body)

    def _read(self, body):
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        body = body | {"stream": True, "return_token_ids": True}
        with self._server.http.stream("POST", path, json=body) as response:
            assert response.status_code == 200, response.read()
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    chunk = json.loads(line.removeprefix("data: "))
                    assert "error" not in chunk, chunk
                    self.id = chunk["id"]
                    self.choices[chunk["choices"][0]["index"]].take(chunk["choices"][0])

    def has(self, tokens):
        if self.reading.done():
            self.reading.result()
        return all(len(self.choices[index].tokens) >= tokens for index in range(self.count))

    def finished(self):
        self.reading.result()
        ids = [self.id, *(f"{self.id}.{index}" for index in range(1, self.count))]
        self.summaries = [self._server.get(f"requests/{id}") for id in ids]
        return self


def run_all(server, disturb=None):
    calls = {name: Call(server, body) for name, body in FEATURES.items()}
    wait_for(lambda: all(call.has(6) for call in calls.values()))
    if disturb:
        disturb(server, calls.values())
    return {name: call.finished() for name, call in calls.items()}


def migrate_all(server, calls):
    replies = [server.in_background(server.post, f"requests/{call.id}/migrate") for call in calls]
    assert [reply.result().status_code for reply in replies] == [200] * len(replies)


def moved_midway(reason):
    return lambda summary: any(
        attempt["reason"] == reason and attempt["first_index"] for attempt in summary["attempts"]
    )


def assert_undisturbed(name, call, calm, was_disturbed):
    assert all(map(was_disturbed, call.summaries)), call.summaries
    for index, expected in calm.choices.items():
        actual = call.choices[index]
        assert actual.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
        assert vars(actual) | {"logprobs": 0} == vars(expected) | {"logprobs": 0}
    if name in ("json_schema", "tools"):
        jsonschema.validate(json.loads(actual.arguments or actual.text), SCHEMA)


def assert_each_has_its_effect(calm):
    """Otherwise, an engine that ignored a field would pass."""
    plain = calm["plain"].choices[0].tokens
    for name in ("repetition_penalty", "frequency_penalty", "logit_bias", "min_tokens"):
        assert calm[name].choices[0].tokens != plain, name
    assert 582 in plain
    assert 582 not in calm["logit_bias"].choices[0].tokens
    for name in ("n", "prompts"):
        assert calm[name].choices[0].tokens != calm[name].choices[1].tokens
    assert len(calm["logprobs"].choices[0].logprobs) == TEXT["max_tokens"]
    assert (calm["tools"].choices[0].text, calm["tools"].choices[0].finish) == ("", "tool_calls")
    assert calm["presence_penalty"].choices[0].tokens != calm["prompts"].choices[0].tokens
