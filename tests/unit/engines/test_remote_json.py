"""JSON and forced calls in each family's markup, from a server that takes only JSON Schema."""

import asyncio
import json
from functools import cache

import pytest
from llguidance import LLTokenizer

from kvferry.engines.remote.constrained import ConstrainedJob
from kvferry.engines.remote.text_codec import TextCodec
from kvferry.engines.stream_engine import Job, Produced
from kvferry.protocol.errors import RefusalError
from tests.families import ARGUMENTS, FAMILIES, REASONING, TOOLS
from tests.unit.chats import chats_of

FORMAT = {"response_format": {"type": "json_object"}}
CHOOSING = ("qwen3.5", "gpt-oss", "kimi-k3", "llama3.1")


class Model:
    """It thinks if it may, and then writes `ARGUMENTS`. Without a schema, it goes beyond them."""

    takes_ids = True

    def __init__(self, name, fields, wants_call):
        self.chats = chats_of(name)
        self.request = self.chats.request(**fields)
        self.codec = TextCodec((vocabulary := self.chats.tokenizer.vocabulary).file)
        self._tokenizer = cache(
            lambda: LLTokenizer(vocabulary.file.read_text(), eos_token=vocabulary.eos_token_id)
        )
        self.form = form = self.request.sampling.json_form
        self.json = json.dumps(ARGUMENTS)
        self._wants_call = wants_call
        self._thought = form.reasoning_opener + REASONING + form.reasoning_closer

    async def stream(self, job, tell, schema=None):
        said, form = self.codec.text(job.tokens[job.prompt_tokens :]), self.form
        start = said.find(self.json[:3])
        if schema is not None:
            tokens = self.chats.spell('"run_code"' if "enum" in schema else self.json)
        elif form.reasoning_closer and form.reasoning_closer not in said:
            tokens = self.codec.markup(self._thought.removeprefix(said) + "I ignore the schema.")
        elif start >= 0:
            tokens = self.codec.tokens(self.json[len(said) - start :] + "} and so on")
        else:
            tokens = self.codec.markup(form.call_starts[0] if self._wants_call else "Well")
        for token in tokens:
            yield Produced([token])
        yield Produced([min(job.sampling.stop_token_ids)], "stop")

    def answer(self, output=()):
        """What a job that starts from `output` tells."""
        prompt, told = self.request.prompt, []
        job = Job(b"", [*prompt, *output], len(prompt), self.request.sampling)
        asyncio.run(ConstrainedJob(self, job, self.form, told.append, self._tokenizer).run())
        assert told[-1].finish == "stop"
        return [produced.tokens for produced in told]

    def text(self, tokens):
        return self.codec.text([t for t in tokens if t not in self.request.sampling.stop_token_ids])

    def read(self, tokens, fields):
        stops = self.request.sampling.stop_token_ids
        end = next((index for index, token in enumerate(tokens) if token in stops), len(tokens))
        return self.chats.read(tokens[: end + 1], **fields)


@pytest.mark.parametrize(
    ("name", "choice", "is_call"),
    [(name, "required", True) for name in FAMILIES]
    + [(name, "auto", is_call) for name in CHOOSING for is_call in (True, False)],
)
def test_the_answer_is_read_as_meant_wherever_it_was_cut_off(name, choice, is_call):
    fields = {"tools": TOOLS, "tool_choice": choice} | FORMAT
    model = Model(name, fields, is_call)
    reasoning = REASONING if model.form.reasoning_closer else ""
    meant = (reasoning, "", [("run_code", ARGUMENTS)]) if is_call else (reasoning, model.json, [])
    parts = model.answer()
    whole = [token for part in parts for token in part]
    assert model.read(whole, fields) == meant
    for count in (1, 2, *range(3, len(parts) - 1, 7), len(parts) - 1):
        before = [token for part in parts[:count] for token in part]
        if model.codec.text(before).endswith(("{", '{"')):
            continue  # This model wouldn't know that it is in its JSON.
        after = [token for part in model.answer(before) for token in part]
        assert model.text(before + after) == model.text(whole), count


def test_a_continuation_that_leaves_the_schema_fails_before_its_token_is_told():
    model = Model("qwen2.5", FORMAT, wants_call=False)
    model.json = '{"a": yes}'
    with pytest.raises(RefusalError, match="left the schema"):
        model.answer(model.chats.spell('{"a'))
