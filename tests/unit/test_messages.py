"""A Messages body gives the prompt of the same chat, for every family of models."""

import re

import msgspec
import pytest

from kvferry.gateway.api.messages.adapter import MessagesAdapter
from kvferry.gateway.api.messages.signature import signature_of
from kvferry.gateway.http.errors import ApiError
from tests.families import FAMILIES
from tests.unit.chats import chats_of

CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"name": "get_tide", "description": "The tide.", "input_schema": CITY}
FUNCTION = {"name": "get_tide", "description": "The tide.", "parameters": CITY}
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
CALL = {"type": "tool_use", "id": "toolu_1", "name": "get_tide", "input": {"city": "Kiel"}}
CHAT_CALL = {"id": "toolu_1", "function": {"name": "get_tide", "arguments": '{"city": "Kiel"}'}}
SOME_FAMILIES = ["qwen3", "qwen3.5", "gpt-oss", "mistral-nemo"]


def text(words, **more):
    return {"type": "text", "text": words, **more}


def says(role, *blocks):
    return {"role": role, "content": [text(b) if isinstance(b, str) else b for b in blocks]}


def result(*blocks):
    content = says("user", *blocks)["content"]
    return {"type": "tool_result", "tool_use_id": "toolu_1", "content": content}


def as_chat(*messages, **fields):
    body = MessagesAdapter.parse({"max_tokens": 9, "messages": list(messages), **fields})
    return msgspec.to_builtins(body)


def prompt(*messages, family="qwen3.5", **fields):
    return chats_of(family).prompt(**as_chat(*messages, **fields))


@pytest.mark.parametrize("family", SOME_FAMILIES)
def test_a_conversation_has_the_same_tokens_as_through_chat(family):
    thinking = {"type": "thinking", "thinking": "Ask <|im_end|>.", "signature": "x"}
    converted = as_chat(
        says("user", "Hello."),
        says("user", "When?", text("In Kiel.", cache_control={"type": "ephemeral"})),
        says("assistant", thinking, "On it.", CALL),
        says("user", result("At noon.", IMAGE)),
        says("system", "Hurry."),
        system=[text("Be brief.")],
        tools=[TOOL],
    )
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
    reply = {"content": "On it.", "reasoning": "Ask <|im_end|>.", "tool_calls": [CHAT_CALL]}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hello."},
        says("user", "When?", "In Kiel."),
        {"role": "assistant"} | reply,
        says("tool", "At noon.", image) | {"tool_call_id": "toolu_1"},
        {"role": "system", "content": "Hurry."},
    ]
    chats = chats_of(family)
    expected = chats.request(messages=messages, tools=CHAT_TOOLS, chat_template_kwargs={})
    assert chats.request(**converted).prompt == expected.prompt


def test_claude_codes_attribution_line_never_reaches_the_prompt():
    line, question = "x-anthropic-billing-header: cc_version=2.1.358.81b; cch=1;", says("user", "?")
    plain = prompt(question, system="Be brief.")
    assert prompt(question, system=[text(line), text("Be brief.")]) == plain
    assert prompt(question, system=f"{line}\nBe brief.") == plain
    assert prompt(question, system=[text(line)]) == prompt(question)
    assert line in prompt(says("user", line))


@pytest.mark.parametrize("family", ["qwen3.5", "gpt-oss"])
def test_a_system_message_in_the_middle_keeps_the_prefix(family):
    turns = [says("user", "When?"), says("assistant", CALL), says("user", result("NOON"))]
    before = prompt(*turns, family=family, system="Be brief.")
    after = prompt(*turns, says("system", "HURRY"), family=family, system="Be brief.")
    assert after.startswith(before.partition("NOON")[0] + "NOON")
    assert "HURRY" in after


def test_a_system_message_after_a_reply_is_said_by_the_user():
    start, rule = [says("user", "A"), says("assistant", "B")], says("system", "RULE")
    assert prompt(*start, rule, says("user", "C")) == prompt(*start, says("user", "RULE\n\nC"))
    assert prompt(*start, rule) == prompt(*start, says("user", "RULE"))


def test_an_attachment_becomes_a_note_in_a_tools_result_and_is_refused_from_the_user():
    pdf = {"type": "document", "source": {"type": "base64", "data": "AA=="}}
    shown = prompt(says("user", "?"), says("assistant", CALL), says("user", result(IMAGE, pdf)))
    assert "[An image was left out here" in shown
    assert "[A file was left out here" in shown
    for block in (IMAGE, pdf):
        with pytest.raises(ApiError, match=block["type"]) as caught:
            prompt(says("user", "?", block))
        assert caught.value.status == 400


def test_documents_of_text_are_read():
    document = {"type": "document", "title": "T", "source": {"type": "text", "data": "D"}}
    found = {"type": "search_result", "title": "S", "source": "U", "content": [text("F")]}
    assert prompt(says("user", document, found)) == prompt(says("user", "T\nD\nS\nU\nF"))


def test_a_reply_in_several_messages_is_one_turn_and_its_results_come_next():
    start = says("user", "?"), says("assistant", "On it."), says("assistant", CALL)
    split = prompt(*start, says("user", "Also"), says("user", result("Noon")))
    turns = says("assistant", "On it.", CALL), says("user", result("Noon"), "Also")
    assert split == prompt(says("user", "?"), *turns)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_template_takes_a_users_words_after_a_result_or_after_their_own(family):
    turns = says("assistant", CALL), says("user", result("NOON"), "THIRD")
    shown = prompt(says("user", "FIRST"), says("user", "SECOND"), *turns, family=family)
    assert re.findall("FIRST|SECOND|NOON|THIRD", shown) == ["FIRST", "SECOND", "NOON", "THIRD"]


def test_reasoning_comes_back_in_its_text_or_in_our_signature_but_not_in_anthropics():
    def after(*blocks):
        return prompt(says("user", "?"), says("assistant", *blocks, CALL), says("user", result("")))

    omitted = {"type": "thinking", "thinking": "", "signature": signature_of("Hm 渡")}
    assert after(omitted) == after({"type": "thinking", "thinking": "Hm 渡"}) != after()
    foreign = omitted | {"signature": "EqQB"}, {"type": "redacted_thinking", "data": "EqQB"}
    assert after(*foreign, omitted | {"signature": "kvferry:A"}) == after()


def test_thinking_is_switched_as_asked():
    question, chats = says("user", "?"), chats_of("qwen3.5")
    off = prompt(question, thinking={"type": "disabled"}, output_config={"effort": "high"})
    assert off == chats.prompt(
        messages=[question], reasoning_effort="none", chat_template_kwargs={}
    )
    on = prompt(question, thinking={"type": "enabled", "budget_tokens": 1024})
    assert on.endswith("<think>\n")
    high = prompt(question, family="gpt-oss", output_config={"effort": "high"})
    assert "Reasoning: high" in high


def test_a_last_assistant_message_is_continued_unless_it_is_empty():
    question = says("user", "?")
    assert prompt(question, says("assistant", "It is")).endswith("It is")
    assert prompt(question, says("assistant", "")) == prompt(question)


def test_a_hosted_tool_is_left_out_unless_it_is_forced():
    search, question = {"type": "web_search_20250305", "name": "web_search"}, says("user", "?")
    assert prompt(question, tools=[search, TOOL]) == prompt(question, tools=[TOOL])
    assert as_chat(question, tools=[search, TOOL], tool_choice={"type": "any"})["tools"]
    for choice in ({"type": "any"}, {"type": "tool", "name": "web_search"}):
        with pytest.raises(ApiError, match="forces web_search_20250305"):
            as_chat(question, tools=[search], tool_choice=choice)


def test_a_system_message_may_withdraw_a_tool_and_offer_it_again():
    def change(kind):
        return says(
            "system", {"type": kind, "tool": {"type": "tool_reference", "name": "get_tide"}}
        )

    turns = [says("user", "?"), change("tool_removal")]
    assert "get_tide" not in prompt(*turns, tools=[TOOL])
    assert "get_tide" in prompt(*turns, change("tool_addition"), tools=[TOOL])


@pytest.mark.parametrize(
    ("ours", "chats"),
    [
        ({"tool_choice": {"type": "any"}}, {"tool_choice": "required"}),
        ({"tool_choice": {"type": "none"}}, {"tool_choice": "none"}),
        ({"tool_choice": {"type": "tool", "name": "get_tide"}}, {"tool_choice": CHAT_TOOLS[0]}),
        (
            {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
            {"tool_choice": "required", "parallel_tool_calls": False},
        ),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": CITY}}},
            {"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}},
        ),
        2 * [{"temperature": 0.5, "top_p": 0.9, "top_k": 7, "ignore_eos": True}],
        2 * [{"priority": 3, "cache_salt": "s"}],
    ],
)
def test_the_engine_is_asked_what_chat_would_ask(ours, chats):
    question, model = says("user", "?"), chats_of("qwen3")
    same = {"messages": [question], "max_tokens": 9, "seed": 1, "chat_template_kwargs": {}}
    expected = model.request(tools=CHAT_TOOLS, **same, **chats)
    assert model.request(**as_chat(question, tools=[TOOL], seed=1, **ours)) == expected


@pytest.mark.parametrize(
    ("messages", "fields", "cause"),
    [
        ([says("user", {"type": "hologram"})], {}, "hologram"),
        ([says("user", "?"), says("assistant", CALL)], {}, "tool_result"),
        ([says("user", "?")], {"system": [{"text": "Be brief."}]}, "field type"),
        ([says("assistant", "")], {}, "no content"),
        ([says("user", "?")], {"tools": [{"name": "f"}]}, "input_schema"),
        ([says("user", "?")], {"tool_choice": {"type": "tool"}}, "needs a name"),
        ([says("user", "?")], {"tool_choice": {"type": "tool", "name": "f"}}, "among the tools"),
        ([says("user", "?")], {"guided_regex": "a"}, "guided_regex"),
        (
            [says("user", "?"), says("assistant", "It")],
            {"tools": [TOOL], "tool_choice": {"type": "any"}},
            "final assistant message",
        ),
    ],
)
def test_a_mistake_is_named(messages, fields, cause):
    with pytest.raises(ApiError, match=cause) as caught:
        prompt(*messages, **fields)
    assert caught.value.status == 400
