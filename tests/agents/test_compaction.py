"""An agent reads logs until they no longer fit in the context."""

import json

from tests.agents.manual import CONTEXT
from tests.agents.programs import ClaudeCode, Codex
from tests.agents.recorder import recording
from tests.harness.scripted import prompts_of, recite

TASK, SUMMARY, ANSWER = "Read the logs.", "The logs so far show CALM_SEAS.", "All is well."
LOG = ("~" * 99 + "\n") * 90
"""Neither agent shortens a result of this size. Each byte of it is a token."""
ONE_AT_A_TIME = [1] * (CONTEXT // len(LOG))


def read_logs(server, kind, folder, turns, knows_context=True):
    """`turns` says how many logs the model reads in each. Gives the result and the overflows."""
    turns, logs = iter(turns), []

    def read_another():
        logs.append(agent.project / f"{len(logs)}.log")
        logs[-1].write_text(LOG)
        return agent.shell(f"cat {logs[-1].name}")

    def play_the_model(body):
        history = body.get("input") or body["messages"]
        if SUMMARY in json.dumps(history):
            recite(server, ("", ANSWER, []))
        elif logs and "summary" in json.dumps(history[-1]):
            recite(server, ("", f"<summary>{SUMMARY}</summary>", []))  # Claude Code asks for tags.
        else:
            recite(server, ("", "Next.", [read_another() for _ in range(next(turns, 0))]))

    with recording(server, play_the_model) as (address, exchanges):
        agent = kind(folder, address, knows_context)
        result = agent.run(TASK)
    signs = "prompt is too long", "context_length_exceeded"
    return result, sum(any(sign in one.reply.text for sign in signs) for one in exchanges)


def assert_finished_from_a_summary(server, result):
    assert (result.returncode, result.stdout.strip()) == (0, ANSWER)
    (last,) = prompts_of(server)
    assert SUMMARY in last
    assert last.count("~") < 2 * len(LOG)


def test_an_agent_that_knows_the_context_compacts_before_it_overflows(server, kind, tmp_path):
    result, overflows = read_logs(server, kind, tmp_path, ONE_AT_A_TIME)
    assert overflows == 0
    assert_finished_from_a_summary(server, result)


def test_claude_code_compacts_after_an_overflow(server, tmp_path):
    result, overflows = read_logs(server, ClaudeCode, tmp_path, ONE_AT_A_TIME, knows_context=False)
    assert overflows == 1
    assert_finished_from_a_summary(server, result)


def test_codex_drops_old_items_while_its_request_for_a_summary_overflows(server, tmp_path):
    # The first turn nearly fills the context, and the second goes far beyond it.
    result, overflows = read_logs(server, Codex, tmp_path, [9, 5])
    assert overflows > 0
    assert_finished_from_a_summary(server, result)


def test_codex_names_an_overflow_that_it_didnt_foresee_and_doesnt_retry(server, tmp_path):
    result, overflows = read_logs(server, Codex, tmp_path, ONE_AT_A_TIME, knows_context=False)
    assert overflows == 1
    assert "ran out of room in the model's context window" in result.stderr
