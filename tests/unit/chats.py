"""A gateway's way from a chat to its reply, in one process, with the model's tokens given."""

import json
import tempfile
from concurrent.futures import Future
from dataclasses import replace
from functools import cache

import msgspec

from kvferry.engines.plan import Plan
from kvferry.engines.settings import EngineSettings
from kvferry.gateway.api.adapter import ReplyContext
from kvferry.gateway.api.chat import ChatAdapter
from kvferry.gateway.api.openai import ChatBody
from kvferry.gateway.chat.formats import ChatFormats
from kvferry.gateway.chat.schema_check import SchemaCheck
from kvferry.gateway.detokenizer import Detokenizer
from kvferry.gateway.generation import TokenCounts
from kvferry.gateway.input_processor import InputProcessor
from kvferry.gateway.output_processor import OutputProcessor, OutputRules
from kvferry.gateway.state.request_state import RequestState
from kvferry.gateway.state.settings import RequestSettings
from kvferry.models.model import find_model
from kvferry.models.settings import ModelSettings
from kvferry.models.tokenizer import Tokenizer
from kvferry.protocol.types import EVERY_ABILITY, Capacity, InstanceInfo, Logprobs
from tests.families import FAMILIES, QUESTION

CONTEXT = 16384


class Chats:
    def __init__(self, family, **settings):
        self._folder = tempfile.TemporaryDirectory()
        self.family, self.stock = family, family.save(folder := self._folder.name)
        model, settings = find_model(folder), ModelSettings(folder, **settings)
        self.tokenizer = Tokenizer(model, settings)
        self.formats = ChatFormats(self.tokenizer, settings)
        plan = Plan(model, EngineSettings(), [], model.vocab_size, CONTEXT)
        self._input_processor = InputProcessor(plan, self.tokenizer, settings, 1 << 20)

    def encode(self, text):
        return self.stock.encode(text, add_special_tokens=False)

    def spell(self, text):
        """With no marker as its token."""
        return [token for character in text for token in self.encode(character)]

    def _accept(self, fields):
        defaults = {"messages": QUESTION, "chat_template_kwargs": self.family.variables}
        body = msgspec.convert(defaults | fields, ChatBody)
        (request,), parsers = self._input_processor.requests("id", body, CONTEXT, SchemaCheck())
        return body, request, parsers

    def request(self, **fields):
        request = self._accept(fields)[1]
        return replace(request, prompt=list(request.prompt))

    def prompt(self, **fields):
        return self.stock.decode(self.request(**fields).prompt)

    def chunks(self, output, *, step=1, end="stop", from_text=False, **fields):
        """The choice in each chunk of a stream, while the tokens come `step` at a time."""
        body, request, parsers = self._accept(fields)
        tokens = self.encode(output) if isinstance(output, str) else output
        abilities = EVERY_ABILITY - {"token_ids"} if from_text else EVERY_ABILITY
        instances = {"a": InstanceInfo(Capacity(1, 1, 1, 1, 1, None, abilities), "")}
        state = RequestState(request, b"", instances, RequestSettings(), 0)
        rules = OutputRules(parsers, body.stop_strings, body.hides_reasoning, self._passing)
        self.processor = processor = OutputProcessor(0, state, Detokenizer(self.tokenizer), rules)
        context = ReplyContext("id", "m", self.tokenizer, 0, lambda: TokenCounts(0, 0, 0))
        self.adapter, data = ChatAdapter(body, context), b""
        self.events = []
        for start in range(0, len(tokens), step):
            state.output += tokens[start : start + step]
            state.logprobs += [Logprobs(-1.0, [])] * step if body.logprobs else []
            state.end = end if start + step >= len(tokens) else None
            while processor.read(deltas := []) or deltas or processor.check:
                self.events += [event for delta in deltas for event in delta.events]
                data += self.adapter.chunks(deltas)
                self.adapter.gather(deltas)
        return [json.loads(line[6:])["choices"][0] for line in data.split(b"\n\n") if line]

    def whole_reply(self):
        return msgspec.to_builtins(self.adapter.whole_reply())

    def choice(self, output, **options):
        """Of the whole reply. The stream must add up to the same."""
        sent = [chunk["delta"] for chunk in self.chunks(output, **options)]
        (choice,) = self.whole_reply()["choices"]
        for name in ("content", "reasoning"):
            assert "".join(d.get(name, "") for d in sent) == (choice["message"].get(name) or "")
        parts = [part for delta in sent for part in delta.get("tool_calls", ())]
        for index, call in enumerate(choice["message"].get("tool_calls", ())):
            first, *rest = [part for part in parts if part["index"] == index]
            type, key = call["type"], "input" if "custom" in call else "arguments"
            streamed = first[type] | {key: "".join(part[type][key] for part in (first, *rest))}
            assert streamed == call[type]
        return choice

    def read(self, output, **options):
        message = self.choice(output, **options)["message"]
        functions = [call["function"] for call in message.get("tool_calls", ())]
        calls = [(one["name"], json.loads(one["arguments"])) for one in functions]
        return message.get("reasoning", ""), message["content"] or "", calls

    def _passing(self, calls):
        self.checked = calls
        (check := Future()).set_result("")
        return check


@cache
def chats_of(name):
    return Chats(FAMILIES[name])
