"""Clients that send too much, too slowly or never read, and requests that take long to prepare."""

import json
import re
import select
import socket
from contextlib import suppress
from http.client import IncompleteRead

import pytest

from tests.harness.in_process import InProcessServer
from tests.harness.server import raw_post, refusal_on, reply_on, wait_for

TEMPLATE = """\
{% if spin %}{% for i in range(99999) %}{% for j in range(99999) %}
{% endfor %}{% endfor %}{% endif %}
{% if escape %}{{ messages.__class__.__mro__[1].__subclasses__() }}{% endif %}
{% if divisor is defined %}{{ 1 / divisor }}{% endif %}
{{ messages[0].content }}"""
LONG = {"prompt": "a", "max_tokens": 900_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def server():
    flags = {
        "--engine": "sim",
        "--instances": 1,
        "--served-model-name": '%b"?"' * 400,
        "--chat-template": TEMPLATE,
        "--max-body-bytes": 2_000_000,
        "--max-intake-bytes": 500_000,
        "--max-schema-bytes": 1000,
        "--read-timeout-s": 5,
        "--write-timeout-s": 5,
        "--log-level": "debug",
    }
    with InProcessServer(*(word for flag in flags.items() for word in flag)) as server:
        yield server
        assert "Traceback" not in server.log


def chat(text="a", **more):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 1} | more


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def test_each_limit_is_named_and_what_is_just_within_it_passes(server):
    def tool(size):
        return [{"type": "function", "function": {"name": "f", "description": "d" * size}}]

    def called(*arguments):
        calls = [{"function": {"name": "f", "arguments": json.dumps(one)}} for one in arguments]
        return chat(messages=[{"role": "assistant", "tool_calls": calls}, *chat()["messages"]])

    limits = [
        (called(nested(128)), called(nested(129)), "128 levels"),
        (called([], []), called([[]] * 2**17, [[]] * 2**17), "262144 arrays"),
        (chat(cache_salt="s" * 1024), chat(cache_salt="s" * 1025), "1024"),
        (chat(x=nested(127)), chat(x=nested(128)), "128 levels"),
        (chat(x=[[]] * (2**18 - 4)), chat(x=[[]] * (2**18 - 3)), "262144 arrays"),
        (chat(tools=tool(900)), chat(tools=tool(1000)), "--max-schema-bytes"),
        (chat(n=128), chat(n=129), "128"),
        (chat(stop=["s"] * 64), chat(stop=["s"] * 65), "64"),
        (chat(stop="s" * 1024), chat(stop="s" * 1025), "1024"),
    ]
    for within, past, named in limits:
        assert server.http.post("/v1/chat/completions", json=within).status_code == 200, named
        refused = server.http.post("/v1/chat/completions", json=past)
        assert refused.status_code == 400, named
        assert named in refused.json()["error"]["message"]


def test_a_body_that_is_too_long_is_refused_before_it_is_sent(server):
    with server.connect(raw_post("/v1/completions", {}, length=10**9)) as client:
        assert refusal_on(client) == (413, "The body is over 2000000 bytes (--max-body-bytes).")
    parts = (b" " * 100_000 for _ in range(21))
    assert server.http.post("/v1/completions", content=parts).status_code == 413


def test_what_isnt_a_whole_request_gets_an_error_and_loses_its_connection(server):
    head = b"GET /health HTTP/1.1\r\nHost: x\r\n"
    cases = [
        (b"ferry\r\n\r\n", 400, "valid HTTP"),
        (b"CONNECT x:1 HTTP/1.1\r\n\r\n", 400, "valid HTTP"),
        (head + b"Cookie: " + b"c" * 70_000 + b"\r\n\r\n", 431, "65536 bytes"),
        (head, 408, "--read-timeout-s"),
        (raw_post("/v1/completions", {}, length=100), 408, "--read-timeout-s"),
    ]
    clients = [server.connect(data) for data, _, _ in cases]
    with server.connect() as silent, server.connect(head + b"\r\n") as stray:
        assert reply_on(stray)[0] == 200
        stray.sendall(b"\r\n")
        assert silent.recv(1) == stray.recv(1) == b""
    for client, (_, status, named) in zip(clients, cases, strict=True):
        with client:
            got, message = refusal_on(client)
            assert (got, named in message) == (status, True), message
            assert client.getsockname()[1] not in server.open_connections()


def with_headers(request, headers):
    return request.replace(b"\r\n", b"\r\n" + headers + b"\r\n", 1)


@pytest.mark.parametrize("offer", [b"h2c", b"websocket"])
def test_an_offer_of_another_protocol_is_passed_over_and_its_body_is_read(server, offer):
    request = raw_post("/v1/completions", {"prompt": "a", "max_tokens": 3, "ignore_eos": True})
    request = with_headers(request, b"Connection: Upgrade\r\nUpgrade: " + offer)
    with server.connect() as client:
        for cut in (0, 20, request.index(b"{"), len(request) - 1):
            client.sendall(request[:cut])
            server.get("instances")  # By its answer, the first part has been read.
            client.sendall(request[cut:])
            status, body = reply_on(client)
            assert (status, json.loads(body)["usage"]["completion_tokens"]) == (200, 3)


def test_a_client_that_asks_before_it_sends_its_body_is_told_to_go_on(server):
    request = with_headers(raw_post("/v1/chat/completions", chat()), b"Expect: 100-continue")
    head, blank, body = request.partition(b"\r\n\r\n")
    with server.connect(head + blank) as client:
        assert client.recv(99) == b"HTTP/1.1 100 Continue\r\n\r\n"
        client.sendall(body)
        assert reply_on(client)[0] == 200


def test_pipelined_streams_are_answered_whole_and_in_order(server):
    body = {"prompt": "a", "ignore_eos": True, "stream": True}
    body["stream_options"] = {"include_usage": True}
    requests = [raw_post("/v1/completions", body | {"max_tokens": n}) for n in (30, 1, 7)]
    requests[-1] = with_headers(requests[-1], b"Connection: close")
    with server.connect(b"".join(requests)) as client, client.makefile("rb") as replies:
        marks = re.findall(rb'200 OK|"completion_tokens":\d+|\[DONE]', replies.read())
    assert marks == [
        mark for n in (30, 1, 7) for mark in (b"200 OK", b'"completion_tokens":%d' % n, b"[DONE]")
    ]


def test_a_header_that_never_ends_is_cut_off(server):
    with server.connect(b"GET /health HTTP/1.1\r\nCookie: ") as client, pytest.raises(OSError):  # noqa: PT011
        client.sendall(b"c" * (64 << 20))


def test_headers_after_a_chunked_body_are_limited_too(server):
    head = b"POST /v1/completions HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n"
    with server.connect(head) as client:
        with suppress(OSError):
            client.sendall(b"Cookie: " + b"c" * (64 << 20))
        assert refusal_on(client)[0] == 431


def test_large_bodies_share_a_bound_and_small_ones_pass_them(server):
    def post(size):
        return server.http.post("/v1/chat/completions", json=chat(x="x" * size))

    def refusal_beside_an_unfinished_body():
        """None if that body was the later to be read, and so was the one refused."""
        unfinished = raw_post("/v1/completions", {"x": "x" * 450_000}, length=460_000)
        with server.connect(unfinished) as client:
            while not select.select([client], [], [], 0.1)[0]:
                if (reply := post(100_000)).status_code != 200:
                    assert post(1000).status_code == 200
                    return reply
        return None

    refused = wait_for(refusal_beside_an_unfinished_body)
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    assert "--max-intake-bytes" in refused.text
    wait_for(lambda: post(600_000).status_code == 200)


def test_a_client_that_leaves_after_a_large_body_is_seen_to_go(server):
    with server.connect(raw_post("/v1/completions", LONG | {"x": "x" * 300_000})):
        (request,) = wait_for(lambda: server.get("requests")["requests"])
    wait_for(lambda: server.get(f"requests/{request['id']}")["state"] == "cancelled")


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_never_reads_a_finished_reply_loses_its_connection(server, stream):
    body = LONG | {"max_tokens": 100, "n": 128, "stream": stream, "return_token_ids": True}
    with server.connect(raw_post("/v1/completions", body)) as client:
        port = client.getsockname()[1]
        wait_for(lambda: port in server.open_connections())
        wait_for(lambda: port not in server.open_connections())
        with pytest.raises((OSError, IncompleteRead)):
            reply_on(client)


def test_a_client_that_falls_behind_gets_every_token_and_its_next_reply(server):
    body = LONG | {"max_tokens": 700, "temperature": 0}
    whole = server.complete(**body)["choices"][0]["text"]
    with server.connect(raw_post("/v1/completions", body | {"stream": True})) as client:
        client.recv(1, socket.MSG_PEEK)
        wait_for(lambda: not server.get("requests")["requests"])
        events = [line[6:] for line in reply_on(client)[1].split(b"\n") if line.startswith(b"data")]
        assert events.pop() == b"[DONE]"
        assert "".join(json.loads(event)["choices"][0]["text"] for event in events) == whole
        client.sendall(raw_post("/v1/chat/completions", chat()))
        assert reply_on(client)[0] == 200


def test_a_template_runs_in_a_sandbox_and_its_errors_are_the_clients(server):
    for variables, named in (({"escape": True}, "unsafe"), ({"divisor": 0}, "division by zero")):
        body = chat(chat_template_kwargs=variables)
        refused = server.http.post("/v1/chat/completions", json=body)
        assert (refused.status_code, named in refused.text) == (400, True), refused.text


def test_a_page_of_another_origin_cant_use_the_admin_routes_whatever_its_name_resolves_to(server):
    def status(host, **headers):
        return server.http.get("/admin/events", headers={"Host": host} | headers).status_code

    browser = {"User-Agent": "Mozilla/5.0"}
    assert status("127.0.0.1:1", Origin="http://127.0.0.1:2") == 403
    assert status("127.0.0.1:1", Origin="null") == 403
    assert status("rebound.example", Origin="http://rebound.example") == 403
    assert status("rebound.example", **browser) == 403
    for own in ("localhost:1", "127.0.0.1:1", "[::1]:1"):
        assert status(own, Origin=f"http://{own}", **browser) == 200
    disguised = {"Accept-Language": "*"}
    assert status("rebound.example", **disguised) == 403
    assert status("a-proxys-name") == 200
    assert status("a-proxys-name", **disguised, **{"Sec-Fetch-Mode": "cors"}) == 200


def test_requests_go_on_while_others_are_being_prepared(server):
    """It is last, since it leaves those threads at work."""
    endless = chat(chat_template_kwargs={"spin": True}, x="x" * 100_000)
    with server.connect(raw_post("/v1/chat/completions", endless)) as client:
        for size in (1, 5000) * 3:
            assert server.stream(prompt="a " * size, max_tokens=5).finished().finish == "length"
        assert not select.select([client], [], [], 0)[0]
