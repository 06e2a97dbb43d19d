"""Codex and Claude Code at work, with the model's words from a scripted upstream."""

import json
import shutil
from itertools import pairwise
from pathlib import Path

import pytest

from kvferry.gateway.chat.prompt import render_prompt
from tests.agents.manual import PAGE, blocks
from tests.agents.programs import ClaudeCode, Codex
from tests.agents.recorder import recording
from tests.families import FAMILIES, REASONING, TEXT
from tests.harness.scripted import prompts_of, recite
from tests.unit.chats import chats_of

TASK, ANSWER = "Which ticket is mine?", "Yours is the last one."
TICKETS = {"a.txt": "TICKET_4711", "b.txt": "BILJETT_Å_渡", "c.txt": "TICKET_0815"}


def read_tickets(server, agent):
    for name, ticket in TICKETS.items():
        (agent.project / name).write_text(ticket)
    first, *others = [agent.shell(f"cat {name}") for name in TICKETS]
    recite(server, (REASONING, TEXT, [first]), (REASONING, "", others), (REASONING, ANSWER, []))
    result = agent.run(TASK)
    assert (result.returncode, result.stdout.strip()) == (0, ANSWER)


def test_an_agent_finishes_a_task_with_its_own_tools(server, kind, tmp_path):
    read_tickets(server, kind(tmp_path))

    first, second, third = prompts_of(server)
    assert TASK in first
    assert "billing-header" not in first  # It differs between Claude Code's conversations.
    assert [ticket in second for ticket in TICKETS.values()] == [True, False, False]
    assert all(ticket in third for ticket in TICKETS.values())
    # Each turn continues the very text that the model read and wrote, with its reasoning.
    assert second.startswith(first + REASONING)
    assert third.startswith(second + REASONING)


def test_an_agent_goes_on_after_it_has_looked_at_a_screenshot(server, kind, tmp_path):
    agent = kind(tmp_path)
    image = shutil.copy(Path(__file__).parents[2] / "docs" / "dashboard.png", agent.project)
    recite(server, (REASONING, "", [agent.view(image)]), (REASONING, ANSWER, []))
    assert agent.run(TASK).stdout.strip() == ANSWER

    first, second = prompts_of(server)
    assert "An image was left out" in second.removeprefix(first)


@pytest.mark.parametrize(
    ("kind", "tool", "result"),
    [(Codex, "goals__get_goal", '"goal":null'), (ClaudeCode, "CronList", "No scheduled jobs")],
)
def test_a_tool_that_is_in_a_namespace_or_rarely_used_is_offered_at_once(
    server, kind, tool, result, tmp_path
):
    recite(server, (REASONING, "", [(tool, {})]), (REASONING, ANSWER, []))
    assert kind(tmp_path).run(TASK).stdout.strip() == ANSWER

    first, second = prompts_of(server)
    assert f'"name": "{tool}"' in first
    assert second.startswith(first)
    assert result in second.removeprefix(first)


def prompt_and_cached_tokens(reply):
    assert reply.status_code == 200, reply.text
    events = [json.loads(line[6:]) for line in reply.text.split("\n") if line.startswith("data: ")]
    if "response" in events[-1]:
        usage = events[-1]["response"]["usage"]
        return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]
    (usage,) = [event["usage"] for event in events if event["type"] == "message_delta"]
    cached = usage["cache_read_input_tokens"]
    return usage["input_tokens"] + cached, cached


@pytest.fixture(scope="module")
def exchanges(server, kind, tmp_path_factory):
    """The three turns of a task, and one more after the user's next message."""
    with recording(server) as (address, exchanges):
        agent = kind(tmp_path_factory.mktemp("recorded"), address)
        read_tickets(server, agent)
        assert agent.run("And my seat?", resume=True).stdout.strip() == ANSWER
    assert len(exchanges) == 4
    return exchanges


def test_each_recorded_turn_finds_the_one_before_it_cached(sim, kind, exchanges):
    counts = []
    for one in exchanges:
        # `sim` would go on until the agent's limit, which changes nothing in the prompt.
        body = json.loads(one.content) | {kind.limit: 16}
        headers = {name: text for name, text in one.headers.items() if "length" not in name.lower()}
        counts.append(prompt_and_cached_tokens(sim.http.post(one.path, headers=headers, json=body)))
    assert counts[0][1] < 0.1 * counts[0][0]
    for (earlier, _), (_, cached) in pairwise(counts):
        assert cached >= 0.9 * earlier


@pytest.mark.parametrize("family", FAMILIES)
def test_every_familys_template_takes_the_recorded_turns(family, kind, exchanges):
    chats = chats_of(family)
    requests = [kind.adapter.parse(json.loads(one.content)) for one in exchanges]
    *turns, last = [render_prompt(one, chats.tokenizer, chats.formats).text for one in requests]
    assert all(text in last for text in (TASK, *TICKETS.values(), ANSWER, "And my seat?"))
    if family != "mistral-nemo":  # It moves the system prompt to the user's last message.
        for earlier, later in pairwise(turns):
            assert later.startswith(earlier[: int(0.99 * len(earlier))])


@pytest.mark.parametrize("title", ["The OpenAI SDK", "The Anthropic SDK"])
def test_the_manuals_example_prints_the_answer(server, title, capsys):
    recite(server, (REASONING, ANSWER, []))
    exec(blocks(title, "python")[0], {})
    assert capsys.readouterr().out == ANSWER + "\n"


def test_the_manual_names_the_versions_that_are_tested(request):
    versions = json.loads(request.path.with_name("package.json").read_text())["dependencies"]
    for package, version in versions.items():
        assert f"`{package}` {version}" in PAGE
