"""The HTTP client of the commands, and what the admin commands make of its failures."""

import asyncio
import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from kvferry.__main__ import make_parser
from kvferry.cli.admin import proxy_for
from kvferry.cli.api_client import ApiClient, HttpStatusError
from kvferry.protocol.errors import CommandError, UsageError

REFUSAL = b'{"error": {"message": "No such request."}}'


@contextmanager
def answering(status, body):
    """Yields a server's URL, and the path and key of each request that it gets."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            seen.append((self.path, self.headers["Authorization"]))
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(body)

        def do_POST(self):
            self.do_GET()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()


def cancel(url, *flags):
    args = make_parser("cancel").parse_args(["cancel", "a/b", "--json", "--url", url, *flags])
    args.run(args)


def chunks(url, **options):
    async def read():
        async with ApiClient(url, "api", "admin") as client:
            return [chunk async for chunk in client.stream("/v1/completions", {}, **options)]

    return asyncio.run(read())


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in "http_proxy", "https_proxy", "all_proxy", "no_proxy":
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


def test_an_admin_command_sends_its_key_and_escapes_its_argument():
    with answering(200, b"{}") as (url, seen):
        cancel(f"{url}/v1/", "--admin-key", "secret")
    assert seen == [("/admin/requests/a%2Fb/cancel", "Bearer secret")]


@pytest.mark.parametrize(
    ("status", "body", "kind", "message"),
    [
        (404, REFUSAL, UsageError, "^No such request.$"),
        (503, REFUSAL, CommandError, "^No such request.$"),
        (200, b"<html>\xff", UsageError, "doesn't answer as kvferry does"),
        (404, b'{"error": "nope"}', UsageError, "doesn't answer as kvferry does"),
        (302, b"", UsageError, "doesn't answer as kvferry does"),
    ],
)
def test_an_admin_command_says_whose_fault_an_error_is(status, body, kind, message):
    with answering(status, body) as (url, seen), pytest.raises(kind, match=message):
        cancel(url)
    assert len(seen) == 1


def test_an_admin_command_names_a_server_that_it_cannot_reach():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for url in f"127.0.0.1:{closed.getsockname()[1]}", "http://[", "127.0.0.1:port":
            with pytest.raises(UsageError, match=r"Can't reach a server at http://.*Check --url"):
                cancel(url)


def test_the_environment_names_the_proxy_except_for_loopback(monkeypatch):
    monkeypatch.setenv("http_proxy", "plain.invalid:3128")
    monkeypatch.setenv("all_proxy", "http://other.invalid")
    monkeypatch.setenv("no_proxy", "near.invalid")
    assert proxy_for("http://far.invalid:8000") == "http://plain.invalid:3128"
    assert proxy_for("https://far.invalid") == "http://other.invalid"
    for host in "near.invalid", "localhost", "127.0.0.1", "[::1]":
        assert proxy_for(f"http://{host}:8000") is None


def test_an_admin_command_goes_through_the_proxy_that_was_chosen(monkeypatch):
    with answering(200, b"{}") as (url, direct), answering(200, b"{}") as (proxy, proxied):
        monkeypatch.setattr("kvferry.cli.admin.proxy_for", lambda _: proxy)
        cancel(url)
    assert (direct, proxied) == ([], [(f"{url}/admin/requests/a%2Fb/cancel", None)])


def test_a_stream_may_repeat_a_long_prompt_in_one_event():
    chunk = {"prompt_token_ids": [100_000] * 200_000}
    events = f": comment\n\ndata: {json.dumps(chunk)}\r\n\r\ndata: [DONE]\n\n"
    with answering(200, events.encode()) as (url, seen):
        assert chunks(url) == [chunk]
    assert seen == [("/v1/completions", "Bearer api")]


def test_a_stream_that_breaks_off_or_holds_an_error_is_a_failure():
    with answering(200, b"data: {}\n\n") as (url, _):
        assert chunks(url, must_end_in_done=False) == [{}]
        with pytest.raises(HttpStatusError, match=r"without \[DONE\]"):
            chunks(url)
    with (
        answering(200, b"data: %b\n\n" % REFUSAL) as (url, _),
        pytest.raises(HttpStatusError) as raised,
    ):
        chunks(url)
    assert raised.value.message == "No such request."
