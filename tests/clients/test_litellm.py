"""LiteLLM, through both of the providers that reach a server like ours."""

import asyncio
import json
from functools import partial

import litellm
import openai
import pytest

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

HELLO = [user("Hello")]
# hosted_vllm/ takes additionalProperties out before it sends this.
NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "next_ferry", "parameters": NO_ARGUMENTS}}]


@pytest.fixture(params=["openai", "hosted_vllm"])
def at(request):
    def options(server, **others):
        address = {"model": f"{request.param}/{server.model}", "api_base": f"{server.url}/v1"}
        return address | {"api_key": KEY} | GREEDY | others

    return options


def counts(reply):
    return reply.usage.prompt_tokens, reply.usage.completion_tokens


def test_a_completion_gives_the_answer_and_its_usage(at, sim):
    text, usage = plain_chat(sim, HELLO)
    options = at(sim, messages=HELLO)
    for reply in litellm.completion(**options), asyncio.run(litellm.acompletion(**options)):
        (choice,) = reply.choices
        assert (choice.message.content, choice.finish_reason) == (text, "length")
        assert counts(reply) == (usage["prompt_tokens"], 6)


def test_a_stream_adds_up_to_the_answer_and_ends_with_our_usage(at, sim):
    text, usage = plain_chat(sim, HELLO)
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    chunks = list(litellm.completion(**at(sim, messages=HELLO, **streamed)))
    (choice,) = litellm.stream_chunk_builder(chunks).choices
    assert (choice.message.content, choice.finish_reason) == (text, "length")
    assert counts(chunks[-1]) == (usage["prompt_tokens"], 6)
    assert chunks[-1].usage.prompt_tokens_details.cached_tokens == 16


def test_a_prefix_is_continued(at, sim):
    begun = {"role": "assistant", "content": "We sail"}
    text, _ = plain_chat(sim, [*HELLO, begun], continue_final_message=True)
    reply = litellm.completion(**at(sim, messages=[*HELLO, begun | {"prefix": True}]))
    assert reply.choices[0].message.content == text


def test_a_streamed_call_adds_up_and_its_result_reaches_the_model(at, real, sim):
    forced = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    chunks = litellm.completion(**at(real, messages=HELLO, max_tokens=40, stream=True, **forced))
    (choice,) = litellm.stream_chunk_builder(list(chunks)).choices
    (call,) = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("next_ferry", {})
    assert choice.finish_reason == "tool_calls"

    result = {"role": "tool", "tool_call_id": call.id, "content": "At noon."}
    called = {"role": "assistant", "tool_calls": [{"function": {"name": "next_ferry"}}]}
    reply = litellm.completion(**at(sim, messages=[*HELLO, choice.message, result]))
    assert reply.choices[0].message.content == plain_chat(sim, [*HELLO, called, result])[0]


@pytest.mark.parametrize(
    ("format", "question"),
    [(Trip, "Which port?"), ({"type": "json_object"}, COPY_JSON)],
    ids=["json_schema", "json_object"],
)
def test_a_response_format_is_kept(at, real, format, question):
    options = at(real, messages=[user(question)], response_format=format, max_tokens=20)
    Trip.model_validate_json(litellm.completion(**options).choices[0].message.content)


def test_text_completions_whole_and_streamed(at, sim):
    texts = plain_texts(sim, ["One", "Two"])
    reply = litellm.text_completion(**at(sim, prompt=["One", "Two"]))
    assert ([choice.text for choice in reply.choices], counts(reply)) == (texts, (2, 12))
    chunks = litellm.text_completion(**at(sim, prompt="One", stream=True))
    assert "".join(chunk.choices[0].text or "" for chunk in chunks) == texts[0]


@pytest.mark.parametrize(
    ("options", "error", "named"),
    [
        ({"api_key": "wrong"}, litellm.AuthenticationError, "--api-key"),
        ({"top_p": 7}, litellm.BadRequestError, "top_p"),
    ],
)
def test_an_error_has_its_class_and_names_its_cause(at, sim, options, error, named):
    with pytest.raises(error, match=named):
        litellm.completion(**at(sim, messages=HELLO, **options))


@pytest.mark.parametrize("limit", TOO_LONG)
def test_a_long_prompt_exceeds_the_context_window(at, sim, limit):
    """A router falls back to a larger model on this error. LiteLLM knows it by its words alone."""
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(**at(sim, messages=[user(TOO_LONG[limit])]))
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.text_completion(**at(sim, prompt=TOO_LONG[limit]))


def test_a_full_queue_makes_the_service_unavailable(at, full):
    ask = partial(litellm.completion, **at(full, messages=HELLO, max_retries=0))
    with pytest.raises(litellm.ServiceUnavailableError, match="--max-queued"):
        ask()
    with pytest.raises(litellm.ServiceUnavailableError, match="--max-queued"):
        list(ask(stream=True))


def test_a_stream_that_fails_midway_raises(at, sim):
    endless = {"max_tokens": 5000, "extra_body": {"ignore_eos": True}, "stream": True}
    stream = litellm.completion(**at(sim, messages=HELLO, **endless))
    next(stream)
    cancel_all(sim)
    with pytest.raises(openai.APIError, match="operator cancelled"):
        list(stream)
