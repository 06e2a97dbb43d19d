"""A conversation through the chat API. Each has a cache salt, so none shares another's KV."""

import uuid
from contextlib import contextmanager
from typing import NamedTuple

from tests.harness.server import wait_for


class ChatTurn(NamedTuple):
    prompt: list[int]
    output: list[int]
    cached_tokens: int
    attempts: list[dict]

    @property
    def length(self):
        return len(self.prompt) + len(self.output)


class Conversation:
    def __init__(self, server):
        self._server, self._salt = server, uuid.uuid4().hex
        self._messages, self._last = [], None

    def say(self, text):
        server, messages = self._server, self._messages
        messages.append({"role": "user", "content": text})
        body = {"messages": messages, "max_tokens": 8, "temperature": 0, "return_token_ids": True}
        response = server.http.post("/v1/chat/completions", json=body | {"cache_salt": self._salt})
        reply = response.raise_for_status().json()
        (choice,) = reply["choices"]
        self._last = ChatTurn(
            server.http.post("/tokenize", json={"messages": messages}).json()["tokens"],
            choice["token_ids"],
            reply["usage"]["prompt_tokens_details"]["cached_tokens"],
            server.get(f"requests/{reply['id']}")["attempts"],
        )
        messages.append({"role": "assistant", "content": choice["message"]["content"]})
        return self._last

    @contextmanager
    def instance_kept_busy(self):
        """By a long prompt, which goes there because it begins as this conversation does."""
        server, last = self._server, self._last
        home, start = last.attempts[-1]["instance"], last.prompt[: len(last.prompt) // 2]
        server.stream(prompt=start + [7] * 7000, max_tokens=100, cache_salt=self._salt)
        wait_for(lambda: any(instance["running"] for instance in server.instances().values()))
        (long,) = server.get("requests")["requests"]
        try:
            assert long["instance"] == home
            yield home
        finally:
            server.post(f"requests/{long['id']}/cancel")
