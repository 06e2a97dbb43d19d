"""What SIGTERM does to clients that are still sending or still reading."""

import subprocess

import psutil
import pytest

from tests.features import CHAT, SLOW_SCHEMA
from tests.harness.load import ENDLESS
from tests.harness.server import Server, command_of, raw_post, refusal_on, wait_for


def test_a_shutdown_refuses_requests_that_are_still_being_read_or_prepared():
    functions = [{"name": f"f{n}", "parameters": SLOW_SCHEMA} for n in range(500)]
    tools = [{"type": "function", "function": function} for function in functions]
    body = {"messages": CHAT, "max_tokens": 1, "tools": tools, "tool_choice": "required"}
    slow = raw_post("/v1/chat/completions", body)
    with (
        Server("--engine", "sim", "--instances", 1, "--shutdown-timeout-s", 1) as server,
        server.connect(slow) as compiling,
        server.connect(slow[:500]) as unfinished,
    ):
        children = psutil.Process(server.process.pid).children
        wait_for(
            lambda: any(
                "kvferry.gateway.chat.schema_check" in command_of(one) for one in children()
            )
        )
        server.process.terminate()
        for client in (compiling, unfinished):
            assert refusal_on(client) == (503, "The server is shutting down.")
        assert server.process.wait() == 0
        assert "Traceback" not in server.log


def test_shutting_down_waits_for_a_slow_reader_whose_answer_is_already_made():
    with Server("--engine", "sim", "--instances", 1, "--served-model-name", "x" * 9000) as server:
        body = ENDLESS | {"stream": True, "max_tokens": 3000}
        with server.http.stream("POST", "/v1/completions", json=body) as response:
            server.wait_until_idle(instances=1)
            server.process.terminate()
            with pytest.raises(subprocess.TimeoutExpired):
                server.process.wait(3)
            assert response.read().endswith(b"data: [DONE]\n\n")
        assert server.process.wait() == 0
