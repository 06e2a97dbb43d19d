"""An agent reads one log after another until they no longer fit in the context."""

import json

from tests.agents.manual import CONTEXT
from tests.agents.recorder import recording
from tests.harness.scripted import prompts_of, recite

TASK, SUMMARY, ANSWER = "Read the logs.", "The logs so far show CALM_SEAS.", "All is well."
LOG_BYTES = 9000
"""Neither agent shortens such a result. Each byte of it is a token."""


class Reader:
    """The model. It reads on until it is asked for a summary, and answers once it has one."""

    def __init__(self, server, kind):
        self._server, self._kind, self._turns = server, kind, 0

    def __call__(self, body):
        self._turns += 1
        history = body.get("input") or body["messages"]
        if "summary" in json.dumps(history[-1]).lower() and SUMMARY not in json.dumps(history):
            message = "", SUMMARY, []
        elif SUMMARY in json.dumps(history) or self._turns > 2 * CONTEXT // LOG_BYTES:
            message = "", ANSWER, []
        else:
            message = "", "", [self._kind.shell(f"cat {self._turns}.log")]
        recite(self._server, message)


def with_logs(agent):
    for number in range(1, 2 * CONTEXT // LOG_BYTES + 1):
        (agent.project / f"{number}.log").write_text(("~" * 99 + "\n") * (LOG_BYTES // 100))
    return agent


def overflows(exchanges):
    signs = "prompt is too long", "context_length_exceeded"
    return sum(any(sign in one.reply.text for sign in signs) for one in exchanges)


def assert_compacted(server, result):
    assert (result.returncode, result.stdout.strip()) == (0, ANSWER)
    (last,) = prompts_of(server)
    assert SUMMARY in last
    assert last.count("~") < CONTEXT / 4


def test_an_agent_that_knows_the_context_compacts_before_it_overflows(server, kind, tmp_path):
    with recording(server, Reader(server, kind)) as (address, exchanges):
        result = with_logs(kind(tmp_path, address)).run(TASK)
    print([(len(e.content), e.reply.status_code, overflows([e])) for e in exchanges])
    assert_compacted(server, result)
    assert overflows(exchanges) == 0


def test_an_overflow_makes_an_agent_compact(server, kind, tmp_path):
    with recording(server, Reader(server, kind)) as (address, exchanges):
        result = with_logs(kind(tmp_path, address, knows_context=False)).run(TASK)
    print([(len(e.content), e.reply.status_code, overflows([e])) for e in exchanges])
    assert overflows(exchanges) > 0
    assert_compacted(server, result)
