"""Which keys and which web pages may use which routes."""

import json

import pytest

from tests.harness.in_process import InProcessServer

PAGE = "https://app.example"


@pytest.fixture(scope="module")
def server():
    with InProcessServer("--engine", "sim", "--instances", 1, "--allowed-origins", PAGE) as server:
        yield server


def post(server, headers=None, **body):
    return server.http.post("/v1/completions", json=body, headers=headers)


def test_a_web_page_needs_to_be_allowed(server):
    def status(**headers):
        headers |= {"Content-Type": "text/plain"}
        content = json.dumps({"prompt": "a", "max_tokens": 1})
        return server.http.post("/v1/completions", content=content, headers=headers).status_code

    assert [status(Origin=origin) for origin in ("https://other.example", "null")] == [403, 403]
    assert status(Host="rebound.example:8000") == 403
    assert status(Host="rebound.example", Origin="http://rebound.example") == 403
    assert server.http.get("/metrics", headers={"Host": "rebound.example"}).status_code == 403
    assert [status(), status(Origin=server.url), status(Host="app.example")] == [200] * 3
    stream = post(server, headers={"Origin": PAGE}, prompt="a", stream=True)
    assert (stream.status_code, stream.headers["access-control-allow-origin"]) == (200, PAGE)
    asking = {"Origin": PAGE, "Access-Control-Request-Method": "POST"}
    assert server.http.options("/v1/completions", headers=asking).status_code == 200
    assert server.http.get("/admin/events", headers={"Origin": PAGE}).status_code == 403


def test_each_key_works_and_has_a_cache_of_its_own():
    def cached(key, **fields):
        headers = {"Authorization": f"Bearer {key}"}
        reply = post(server, headers=headers, prompt=[7] * 100, **fields).raise_for_status().json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    flags = "--engine", "sim", "--instances", 1, "--api-key", "A", "--api-key", "B"
    with InProcessServer(*flags) as server:
        assert [cached(key) for key in "ABAB"] == [0, 0, 96, 96]
        assert cached("B", cache_salt="A") == 0
        assert post(server, headers={"Authorization": "Bearer A B"}).status_code == 401
