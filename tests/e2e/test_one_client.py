"""What one client can take from the others."""

import json

import psutil
import pytest

from tests.e2e.server import Server, raw_post, wait_for

ENDLESS = {"prompt": "a", "max_tokens": 8000, "ignore_eos": True}
PAGE = "https://app.example"
SPIN = "{% for i in range(turns | default(0)) %}{% for m in messages * 999 %}{{ m.x }}"
TEMPLATE = SPIN + "{% endfor %}{% endfor %}{{ messages[0].content }}"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    (profile := tmp_path_factory.mktemp("profile") / "slow.yaml").write_text("base_ms: 5")
    engine = "--engine", "sim", "--profile", profile, "--instances", 1, "--max-num-seqs", 4
    limits = "--max-queued", 40, "--max-held-bytes", 60 << 20, "--max-model-len", 8192
    with Server(*engine, *limits, "--allowed-origins", PAGE, "--chat-template", TEMPLATE) as server:
        yield server


@pytest.fixture
def server(shared):
    yield shared
    for request in shared.get("requests")["requests"]:
        shared.post(f"requests/{request['id']}/cancel")
    shared.wait_until_idle(instances=1)


def post(server, path="/v1/completions", headers=None, **body):
    return server.http.post(path, json=body or {"prompt": "a"}, headers=headers)


def test_a_completion_with_many_choices_takes_its_turn(server):
    crowd = server.stream(prompt=list("abcdefgh"), n=128, max_tokens=8, ignore_eos=True).until(100)
    before = len(crowd.tokens)
    server.complete(prompt="mine", max_tokens=1)
    assert len(crowd.tokens) - before < 100 * 8, "of its 1,024 choices"
    crowd.leave()


def test_a_full_queue_refuses_several_choices_as_it_does_one(server):
    for _ in range(4):
        server.stream(**ENDLESS).until(1)
    for _ in range(40):
        server.in_background(post, server, **ENDLESS)
    wait_for(lambda: server.get("instances")["queued"] == 40)
    for prompt in ("a", ["a", "b"]):
        response = post(server, prompt=prompt, n=2)
        assert (response.status_code, response.json()["error"]["code"]) == (503, "queue_full")


def completions_in(server):
    return {request["id"].partition(".")[0] for request in server.get("requests")["requests"]}


def test_large_requests_are_held_compactly_and_then_refused_while_small_ones_are_answered(server):
    large = raw_post("/v1/completions", {"prompt": [[300] * 3000] * 1024, "max_tokens": 1})
    process = psutil.Process(server.process.pid)
    before, clients = process.memory_info().rss, []
    for held in (1, 2):
        clients.append(server.connect(large))
        wait_for(lambda n=held: len(completions_in(server)) == n)
    with server.connect(large) as refused:
        reply = refused.recv(4096).decode()
    assert reply.startswith("HTTP/1.1 503")
    assert post(server, prompt="small", max_tokens=1, priority=-1).status_code == 200
    assert process.memory_info().rss - before < 250 << 20, "each took 120 MB as lists"
    for client in clients:
        client.close()


def test_an_answer_that_outgrows_the_limit_is_ended_and_its_neighbour_isnt():
    flags = "--engine", "sim", "--instances", 1, "--max-held-bytes", 4 << 20
    with Server(*flags, "--max-model-len", 8192) as server:
        huge = server.in_background(post, server, **ENDLESS, n=128)
        while not huge.done():
            assert len(server.tokens(prompt="a", max_tokens=20, ignore_eos=True)) == 20
        assert huge.result().status_code == 503
        assert "--max-held-bytes" in huge.result().text
        server.wait_until_idle(instances=1)


def chat(turns):
    return {
        "messages": [{"role": "user", "content": "a"}],
        "chat_template_kwargs": {"turns": turns},
    }


def test_a_template_is_stopped_when_its_client_leaves_or_its_time_is_up(server):
    # There are four threads for such chats, so the last would wait for the limit of the first.
    leavers = [server.connect(raw_post("/v1/chat/completions", chat(99999))) for _ in range(12)]
    stayer = server.in_background(post, server, "/v1/chat/completions", **chat(99999))
    assert post(server).status_code == 200
    for client in leavers:
        client.close()
    assert post(server, "/v1/chat/completions", **chat(1), max_tokens=1).status_code == 200
    assert not stayer.done()
    assert "takes over 10 s" in stayer.result().json()["error"]["message"]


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
    with Server(*flags) as server:
        assert [cached(key) for key in "ABAB"] == [0, 0, 96, 96]
        assert cached("B", cache_salt="A") == 0
        assert post(server, headers={"Authorization": "Bearer A B"}).status_code == 401


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        (rb'{"prompt": [ [1, 2] , [3] ], "max_tokens": 1, "top_p": null}', 200, '"index":1'),
        (rb'{"prompt": [[1], "a]"], "max_tokens": 1}', 200, '"index":1'),
        (rb'{"prompt": [[1], [1.5]]}', 400, "prompt[1][0]"),
        (rb'{"prompt": [[1], [-1]]}', 400, "token id -1"),
        (rb'{"prompt": [[[1]]]}', 400, "prompt[0][0]"),
        (rb'{"prompt": "cut \ud83d"}', 400, "half of a character"),
        (b'{"prompt": "\xff"}', 400, "isn't valid JSON"),
        (b"[1]", 400, "must be a JSON object"),
        (b'{"prompt": "a", "stop_token_ids": [%b1]}' % (b"1," * 600_000), 400, "stop_token_ids is"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_body_that_is_decoded_field_by_field_means_the_same(server, body, status, named):
    response = server.http.post("/v1/completions", content=body)
    assert (response.status_code, named in response.text) == (status, True), response.text
