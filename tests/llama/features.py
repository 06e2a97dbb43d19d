"""What a real upstream can do by itself, it can do behind kvferry.

A subclass gives a `server` with one upstream, which has SmolLM2's chat template.
"""

import uuid
from typing import Literal

import httpx
import openai
import pydantic
import pytest

from tests.models import SMOL

STORY = "The ferry left at dawn and came back at dusk. " * 12
POOLING = "--runner", "pooling", "--tokenizer", SMOL
QUESTION = [{"role": "user", "content": "Which city is the capital of France? Is it big?"}]


class City(pydantic.BaseModel):
    name: Literal["Paris", "Zürich"]
    is_big: bool


class Tide(pydantic.BaseModel):
    port: Literal["Dover", "Calais"]


def chat(server, method="create", **fields):
    fields = {"messages": QUESTION, "temperature": 0, "max_tokens": 60} | fields
    return getattr(server.openai.chat.completions, method)(model=server.model, **fields)


def ask_upstream(server, path, **body):
    (url,) = server.upstreams
    options = {"headers": {"Authorization": "Bearer secret"}, "timeout": 120, "trust_env": False}
    return httpx.post(url + path, json=body, **options).raise_for_status().json()


class RealFeatures:
    def test_greedy_text_is_the_upstreams_own_for_the_same_chat(self, server):
        fields = {"messages": QUESTION, "temperature": 0, "max_tokens": 20}
        own = ask_upstream(server, "/v1/chat/completions", model="smol", **fields)
        ours = chat(server, **fields)
        assert ours.choices[0].message.content == own["choices"][0]["message"]["content"]
        assert ours.usage.prompt_tokens == own["usage"]["prompt_tokens"]

    def test_parse_gives_an_object(self, server):
        (choice,) = chat(server, "parse", response_format=City).choices
        assert (type(choice.message.parsed), choice.finish_reason) == (City, "stop")

    @pytest.mark.parametrize("is_named", [True, False], ids=["named", "required"])
    def test_a_forced_call_is_valid_streamed_or_whole(self, server, is_named):
        tools = [openai.pydantic_function_tool(model) for model in (City, Tide)]
        named = {"type": "function", "function": {"name": "Tide"}}
        fields = {"tools": tools, "tool_choice": named if is_named else "required"}
        with chat(server, "stream", **fields) as stream:
            replies = [stream.get_final_completion(), chat(server, "parse", **fields)]
        for reply in replies:
            (call,) = reply.choices[0].message.tool_calls
            assert isinstance(call.function.parsed_arguments, Tide if is_named else City | Tide)
            assert not reply.choices[0].message.content

    def test_logprobs_are_those_of_transformers(self, server, stock, tokenizer):
        import torch

        prompt = tokenizer.encode("The capital of France is", special_tokens=False)
        (choice,) = server.complete(prompt=prompt, max_tokens=3, logprobs=2)["choices"]
        with torch.no_grad():
            logits = stock(torch.tensor([prompt + choice["token_ids"][:-1]])).logits[0, -3:]
        best = logits.log_softmax(-1).topk(2).values.flatten().tolist()
        given = [value for top in choice["logprobs"]["top_logprobs"] for value in top.values()]
        assert given == pytest.approx(best, abs=0.05)
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(best[::2], abs=0.05)

    def test_a_schema_that_the_upstream_cant_take_is_a_400(self, server):
        schema = {"type": "string", "pattern": "a"}  # It wants a pattern to have anchors.
        format = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
        with pytest.raises(openai.BadRequestError, match="The upstream answered"):
            chat(server, response_format=format)

    def reused(self, server, prompt, salt):
        raise NotImplementedError

    def test_a_prompt_is_reused_within_a_salt_and_never_across_salts(self, server):
        prompt = uuid.uuid4().hex + STORY
        salts = ["a", "a", "b", "b", None]
        reused = [self.reused(server, prompt, salt) > 100 for salt in salts]
        assert reused == [False, True, False, True, False]
        # A salt that has the start of another's prompt gets no more than that.
        self.reused(server, prompt + STORY, "a")
        assert self.reused(server, prompt + STORY, "b") < 200


def assert_embeds(server, network, tokenizer):
    """These servers normalize every embedding."""
    import torch

    texts = ["A ferry", "Zürich, 渡し船", STORY[:300]]
    reply = server.http.post("/v1/embeddings", json={"input": texts}).raise_for_status().json()
    for text, item in zip(texts, reply["data"], strict=True):
        tokens = torch.tensor([tokenizer.encode(text, special_tokens=True)])
        last = network.model(tokens).last_hidden_state[0, -1]
        assert item["embedding"] == pytest.approx((last / last.norm()).tolist(), abs=5e-3)
