"""A takeover at any token of reasoning, text or a tool call changes no event."""

from contextlib import closing

import pytest

from kvferry.gateway.api.stored.records import read_progress
from kvferry.gateway.response_store.backend import FIRST_EPOCH
from kvferry.gateway.response_store.location import open_store
from kvferry.gateway.response_store.settings import ResponseStoreSettings
from tests.families import FAMILIES
from tests.harness.background import BackgroundStream
from tests.harness.in_process import InProcessServer
from tests.harness.response_events import validate
from tests.harness.scripted import recite, serving
from tests.harness.server import wait_for

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"type": "function", "name": "get_tide", "parameters": CITY, "strict": True}
BODY = {"input": "When is high tide?", "tools": [TOOL], "background": True}
ANSWER = ("A tool.", "On it.", [("get_tide", {"city": "Zürich"})])


@pytest.fixture
def url(tmp_path):
    return f"sqlite:{tmp_path}/db"


@pytest.fixture
def server(url):
    def with_store(*flags, **options):
        return InProcessServer(*flags, "--response-store", url, "--max-num-seqs", 64, **options)

    with serving(FAMILIES["qwen3.5"], kind=with_store) as server:
        yield server
        server.wait_until_idle(instances=1)
        assert "Traceback" not in server.log


def test_a_takeover_at_any_token_changes_no_event(server, url):
    recite(server, ANSWER)
    undisturbed = BackgroundStream(server, BODY).finished(server)
    validate(undisturbed.events)
    response = undisturbed.events[-1]["response"]
    assert [item["type"] for item in response["output"]] == [
        "reasoning",
        "message",
        "function_call",
    ]

    tokens, prompt_tokens = response["usage"]["output_tokens"], response["usage"]["input_tokens"]
    server.upstream.control(hangs=True, prompt_length=prompt_tokens)
    cuts = range(0, tokens, -(-tokens // 48))
    streams = {cut: BackgroundStream(server, BODY | {"seed": cut}) for cut in cuts}
    with closing(open_store(ResponseStoreSettings(url), "")) as store:
        wait_for(
            lambda: all(read_progress(store, s.id, "")[1].tokens == n for n, s in streams.items())
        )
        wait_for(lambda: len(server.upstream.control()["prompts"]) > len(streams))
        server.upstream.control(hangs=False)
        for stream in streams.values():
            store.release(stream.id, FIRST_EPOCH)
    for cut, stream in streams.items():
        assert stream.finished(server).comparable == undisturbed.comparable
        assert f"Continuing {stream.id} from token {cut}\n" in server.log
