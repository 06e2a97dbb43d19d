"""A client of background responses, which rejoins whenever its connection breaks."""

import json
import re
import uuid
from contextlib import suppress

import httpx

from tests.harness.server import wait_for

LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


def background_body(tokens, **more):
    """Each has its own salt, so that none finds another's prompt cached."""
    return {
        "input": "Tell me a long story.",
        "background": True,
        "max_output_tokens": tokens,
        "ignore_eos": True,
        "seed": 7,
        "cache_salt": uuid.uuid4().hex,
    } | more


def events_of(response):
    assert response.status_code == 200, response.read()
    lines = response.iter_lines()
    return (json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: "))


class BackgroundStream:
    def __init__(self, server, body):
        self.events = []
        self._reading = server.in_background(
            self._read, server, "POST", "", body | {"stream": True}
        )

    @property
    def id(self):
        return self.until(1).events[0]["response"]["id"]

    def until(self, count):
        wait_for(lambda: len(self.events) >= count or self._reading.done())
        assert len(self.events) >= count, self._reading.result()
        return self

    def broken(self):
        self._reading.result(120)
        assert self.events[-1]["type"] not in LAST_EVENTS
        return self

    def finished(self, server):
        def has_ended():
            if self.events[-1]["type"] not in LAST_EVENTS:
                after = self.events[-1]["sequence_number"]
                self._read(server, "GET", f"/{self.id}?stream=true&starting_after={after}")
            return self.events[-1]["type"] in LAST_EVENTS

        self._reading.result(120)
        wait_for(has_ended)
        return self

    @property
    def comparable(self):
        """Its events, without what differs between two runs: the response's id and its times."""
        text = json.dumps(self.events).replace(self.id.removeprefix("resp_"), "ID")
        assert len(set(re.findall(r'"created_at": \d+', text))) == 1
        return json.loads(re.sub(r'("(?:created|completed)_at": )\d+', r"\g<1>0", text))

    def _read(self, server, method, path, body=None):
        with (
            suppress(httpx.TransportError),
            server.http.stream(method, f"/v1/responses{path}", json=body) as response,
        ):
            for event in events_of(response):
                self.events.append(event)
