"""LangChain's `ChatOpenAI` and `OpenAI`."""

import asyncio
import json

import openai
import pytest
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI, OpenAI

from tests.clients.prompts import (
    COPY_JSON,
    GREEDY,
    KEY,
    TOO_LONG,
    Trip,
    cancel_all,
    plain_chat,
    plain_texts,
    user,
)
from tests.families import FAMILIES
from tests.harness.scripted import prompts_of, recite, serving


@tool
def next_ferry() -> str:
    """When the next ferry leaves."""
    return "At noon."


def pointed_at(server):
    return {"base_url": f"{server.url}/v1", "api_key": KEY, "model": server.model}


def chat(server, **options):
    return ChatOpenAI(**pointed_at(server) | GREEDY | options)


def llm(server, **options):
    return OpenAI(**pointed_at(server) | GREEDY | options)


def joined(chunks):
    first, *rest = chunks
    return sum(rest, first)


def counts(message):
    usage = message.usage_metadata
    return usage["input_tokens"], usage["output_tokens"]


def test_the_defaults_work(sim):
    assert ChatOpenAI(**pointed_at(sim)).invoke("Hello", stop=list("aeiou")).usage_metadata
    assert OpenAI(**pointed_at(sim)).generate(["A"], stop=list("aeiou")).llm_output["token_usage"]


def test_invoke_gives_the_answer_and_its_usage(sim):
    text, usage = plain_chat(sim, [{"role": "system", "content": "Be brief."}, user("Hello")])
    answer = chat(sim).invoke([("system", "Be brief."), ("human", "Hello")])
    assert (answer.content, counts(answer)) == (text, (usage["prompt_tokens"], 6))
    assert answer.usage_metadata["input_token_details"]["cache_read"] == 16
    assert answer.response_metadata["finish_reason"] == "length"


def test_a_stream_adds_up_to_the_answer_and_its_usage(sim):
    text, usage = plain_chat(sim, [user("Hello")])
    answer = joined(chat(sim, stream_usage=True).stream("Hello"))
    assert (answer.content, counts(answer)) == (text, (usage["prompt_tokens"], 6))
    assert answer.response_metadata["finish_reason"] == "length"


def test_a_batch_keeps_its_order_on_threads_and_on_asyncio(sim):
    questions = ["One", "Two", "Three"]
    texts = [plain_chat(sim, [user(question)])[0] for question in questions]
    assert [answer.content for answer in chat(sim).batch(questions)] == texts
    assert [answer.content for answer in asyncio.run(chat(sim).abatch(questions))] == texts


def test_extra_body_carries_vllms_fields(sim):
    (first,) = sim.http.post(
        "/v1/chat/completions",
        json=GREEDY | {"messages": [user("Hello")], "max_tokens": 1, "return_token_ids": True},
    ).json()["choices"][0]["token_ids"]
    assert counts(chat(sim, extra_body={"stop_token_ids": [first]}).invoke("Hello"))[1] == 1


def test_reasoning_effort_reaches_the_chat_template():
    with serving(FAMILIES["gpt-oss"]) as server:
        for effort in ("low", "high"):
            recite(server, ("A greeting.", "Hello.", []))
            model = chat(server, max_tokens=200, reasoning_effort=effort)
            assert model.invoke("Hello").content == "Hello."
            (prompt,) = prompts_of(server)
            assert f"Reasoning: {effort}" in prompt


def test_reasoning_effort_changes_nothing_for_a_model_that_doesnt_reason(sim):
    text, _ = plain_chat(sim, [user("Hello")])
    assert chat(sim, reasoning_effort="low").invoke("Hello").content == text


def test_messages_may_have_lists_of_strings_and_calls_without_ids(sim):
    called = AIMessage("", tool_calls=[{"name": "f", "args": {}, "id": None}])
    plain = {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}
    answer = chat(sim).invoke([HumanMessage(["One", "Two"]), called])
    assert answer.content == plain_chat(sim, [user("One\nTwo"), plain])[0]


def test_a_forced_call_is_made_and_its_result_reaches_the_model(real, sim):
    asked = HumanMessage("When?")
    forced = chat(real, max_tokens=40).bind_tools([next_ferry], tool_choice="next_ferry")
    called = forced.invoke([asked])
    (call,) = called.tool_calls
    assert (call["name"], call["args"]) == ("next_ferry", {})

    model = chat(sim).bind_tools([next_ferry])
    history = [
        user("When?"),
        {"role": "assistant", "tool_calls": [{"function": {"name": "next_ferry"}}]},
        {"role": "tool", "content": "At noon."},
    ]
    text, _ = plain_chat(sim, history, tools=model.kwargs["tools"])
    assert model.invoke([asked, called, next_ferry.invoke(call)]).content == text


def test_a_streamed_call_adds_up(real):
    model = chat(real, max_tokens=40).bind_tools(
        [Trip], tool_choice="any", parallel_tool_calls=False, strict=True
    )
    answer = joined(model.stream("To Dover"))
    (call,) = answer.tool_calls
    assert (call["name"], answer.response_metadata["finish_reason"]) == ("Trip", "tool_calls")
    assert Trip(**call["args"]).model_dump() == json.loads(answer.tool_call_chunks[0]["args"])


@pytest.mark.parametrize("method", ["json_schema", "function_calling", "json_mode"])
def test_structured_output(real, method):
    model = chat(real, max_tokens=40).with_structured_output(Trip, method=method)
    assert model.invoke(COPY_JSON) == Trip(port="Dover")


def test_streamed_structured_output(real):
    *_, last = chat(real, max_tokens=40).with_structured_output(Trip).stream(COPY_JSON)
    assert last == Trip(port="Dover")


def test_the_completions_llm_invokes_streams_and_batches(sim):
    texts = plain_texts(sim, ["One", "Two"])
    assert llm(sim).invoke("One") == "".join(llm(sim).stream("One")) == texts[0]
    assert llm(sim).batch(["One", "Two"]) == texts


def test_the_completions_llm_gives_each_prompt_its_own_choices(sim):
    sampled = {"n": 2, "temperature": 1, "seed": 3}
    result = llm(sim, best_of=2, **sampled).generate(["One", "Two"])
    assert [[choice.text for choice in choices] for choices in result.generations] == [
        plain_texts(sim, prompt, **sampled) for prompt in ("One", "Two")
    ]
    assert result.llm_output["token_usage"]["completion_tokens"] == 4 * 6


@pytest.mark.parametrize(
    ("options", "error", "named"),
    [
        ({"api_key": "wrong"}, openai.AuthenticationError, "--api-key"),
        ({"model": "other"}, openai.NotFoundError, "SmolLM2"),
        ({"top_p": 7}, openai.BadRequestError, "top_p"),
        ({"verbosity": "low"}, openai.BadRequestError, "verbosity"),
        ({"use_responses_api": True, "top_p": 7}, openai.BadRequestError, "top_p"),
    ],
)
def test_an_error_has_its_class_and_names_its_cause(sim, options, error, named):
    with pytest.raises(error, match=named):
        chat(sim, **options).invoke("Hello")


@pytest.mark.parametrize("limit", TOO_LONG)
def test_a_long_prompt_is_a_context_overflow(sim, limit):
    """Agents shorten their history on this error. LangChain knows it by its words alone."""
    with pytest.raises(ContextOverflowError):
        chat(sim).invoke(TOO_LONG[limit])


def test_a_full_queue_is_an_error_with_its_code(full):
    with pytest.raises(openai.InternalServerError) as caught:
        chat(full, max_retries=0).invoke("Hello")
    assert (caught.value.status_code, caught.value.code) == (503, "queue_full")


def test_a_stream_that_fails_midway_raises(sim):
    stream = chat(sim, max_tokens=5000, extra_body={"ignore_eos": True}).stream("Hello")
    next(stream)
    cancel_all(sim)
    with pytest.raises(openai.APIError, match="operator cancelled"):
        list(stream)
