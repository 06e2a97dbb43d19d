"""The OpenAPI document, held to the server."""

import signal
import subprocess

import pytest
import schemathesis

from tests.clients.prompts import KEY
from tests.harness.load import ENDLESS
from tests.harness.server import Server, wait_for

CHECKS = """not_a_server_error status_code_conformance content_type_conformance ignored_auth
    response_schema_conformance negative_data_rejection unsupported_method"""
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 3}


@pytest.fixture(scope="module")
def server():
    """Its contexts are short, so that no random request is long."""
    flags = "--engine", "sim", "--max-model-len", 200
    with Server(*flags, "--api-key", KEY, "--admin-key", KEY, key=KEY) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def fuzz(server, program, tmp_path):
    def run(*selection):
        command = [
            *(program("schemathesis"), "run", f"{server.url}/openapi.json", "--seed", "1"),
            *("--header", f"Authorization: Bearer {KEY}", "--checks", ",".join(CHECKS.split())),
            *("--max-examples", "40", "--request-timeout", "120", "--phases", "coverage,fuzzing"),
            *selection,
        ]
        done = subprocess.run(command, capture_output=True, text=True, check=False, cwd=tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr

    return run


def test_schemathesis_finds_no_fault_in_the_inference_routes(server, fuzz):
    fuzz("--include-tag", "inference")
    assert server.metrics()["requests_total"] > 20


def test_schemathesis_finds_no_fault_in_the_admin_routes(server, fuzz):
    """The node is cordoned, so that scaling at random starts no process."""
    fuzz("--include-path-regex", "uncordon")
    server.post("nodes/127.0.0.1/cordon").raise_for_status()
    fuzz("--include-tag", "admin", "--exclude-path-regex", "uncordon|restart")


def test_the_replies_that_random_requests_cant_reach_fit_it_too():
    with Server("--engine", "sim", "--profile", "pro6000-8b") as server:
        document = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())
        document.validate()

        def call(method, path, body=None, **names):
            response = server.http.request(method, path.format(**names), json=body)
            assert response.is_success, response.text
            document[path][method].validate_response(response)

        stream = server.stream(**ENDLESS).until(1)
        call("POST", "/v1/chat/completions", CHAT | {"return_token_ids": True})
        for path in ("/v1/completions", "/generate", "/generate_benchmark"):
            call("POST", path, {"prompt": "a", "n": 2})
        call("POST", "/v1/responses", {"input": "Hello", "max_output_tokens": 3})
        call("POST", "/v1/messages", CHAT)
        call("POST", "/v1/messages/count_tokens", CHAT)
        call("POST", "/tokenize", CHAT | {"return_token_strs": True})
        call("GET", "/v1/models/{name}", name=server.model)
        call("POST", "/admin/requests/{id}/migrate", {}, id=stream.id)
        call("GET", "/admin/requests")
        call("GET", "/admin/requests/{id}", id=stream.id)
        call("POST", "/admin/requests/{id}/cancel", id=stream.id)
        call("POST", "/admin/restart")
        server.signal(first := next(iter(server.instances())), signal.SIGKILL)
        wait_for(lambda: first not in server.instances())
        call("GET", "/admin/instances")
        server.wait_until_idle()
        call("POST", "/admin/instances/{id}/drain", {}, id=next(iter(server.instances())))
        call("POST", "/admin/scale", {"instances": 2})
        call("POST", "/admin/nodes/{id}/cordon", {}, id="127.0.0.1")
        call("POST", "/admin/nodes/{id}/uncordon", {}, id="127.0.0.1")
        call("GET", "/admin/events")
