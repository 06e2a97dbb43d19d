"""Choosing a model's tool call parser and reasoning parser, once at start."""

import json
import logging
from typing import Any

from kvferry.gateway.chat.template_probe import PROBE_ARGUMENTS, PROBE_NAME, TemplateProbe, Turn
from kvferry.gateway.parsers.families import HARMONY, HARMONY_CALLS, REASONING
from kvferry.gateway.parsers.formats import CallFormat
from kvferry.gateway.parsers.response_template import CALLS_FIELD, REASONING_FIELDS, markup_of
from kvferry.models.settings import ModelSettings
from kvferry.models.tokenizer import ChatTemplateError, Tokenizer
from kvferry.protocol.errors import UsageError, blaming_input

log = logging.getLogger(__name__)

BY_RESPONSE_TEMPLATE = "hf"


class ChatFormats:
    def __init__(self, tokenizer: Tokenizer, settings: ModelSettings) -> None:
        self._tokenizer = tokenizer
        self._probe = probe = TemplateProbe(tokenizer.template_for_tools, self._try_to_render)
        self.traits = probe.traits()
        wanted, own = settings.tool_call_parser, tokenizer.response_template or {}
        fields = own.get("fields", {})

        self.reasoning_name: str | None = settings.reasoning_parser
        if self.reasoning_name == "auto":
            found = probe.reasoning_format(lambda marker: marker in tokenizer.added_tokens(marker))
            has_own = REASONING_FIELDS.intersection(fields)
            self.reasoning_name = found or (BY_RESPONSE_TEMPLATE if has_own else None)
        self.reasoning = REASONING.get(self.reasoning_name or "")

        self.calls_name: str | None = None
        self.calls: CallFormat | None = None
        if wanted != BY_RESPONSE_TEMPLATE:
            chosen = probe.call_format(None if wanted == "auto" else wanted)
            self.calls_name, self.calls = chosen or (None, None)
        elif CALLS_FIELD not in fields:
            raise UsageError(
                "--tool-call-parser hf needs a response_template with tool_calls, and this "
                "model's tokenizer has none."
            )
        # Calls can't be read without the reasoning around them, or a thought would pass for one.
        is_better = not self.calls or self.reasoning_name == BY_RESPONSE_TEMPLATE
        if wanted in ("auto", BY_RESPONSE_TEMPLATE) and CALLS_FIELD in fields and is_better:
            self.calls_name = BY_RESPONSE_TEMPLATE
        if self.calls is HARMONY_CALLS:
            self.reasoning_name, self.reasoning = "openai_gptoss", HARMONY

        self.response_markup = ""
        if BY_RESPONSE_TEMPLATE in (self.calls_name, self.reasoning_name):
            with blaming_input("Can't use the response_template of the model's tokenizer."):
                tokenizer.response_parser("", [])
            self.response_markup = markup_of(own)
        formats = (self.reasoning, self.calls)
        markup = "\n".join(text for format in formats if format for text in format.markup)
        self.markers = tokenizer.added_tokens(f"{markup}\n{self.response_markup}")
        self.control = tokenizer.control_tokens("\n".join([probe.text, *self.markers]))

    def report(self) -> None:
        if not self._tokenizer.template_for_tools:
            return
        names = {BY_RESPONSE_TEMPLATE: "the model's response_template", None: "none"}
        calls, reasoning = (names.get(n, n) for n in (self.calls_name, self.reasoning_name))
        if self.calls and not self.traits.lists_tools:
            calls = f"{calls}, with the tools listed in the system message"
        log.info("Tool call parser: %s. Reasoning parser: %s.", calls, reasoning)
        if not self.calls_name:
            log.warning(
                "Warning: The chat template has tool calls in a format that kvferry doesn't know, "
                "so a request with tools gets a 400. If it is one of those of --tool-call-parser, "
                "name it."
            )

    def format_as_written(self, end_markers: list[str]) -> CallFormat | None:
        """For a grammar: one call, just as the template writes it, if its arguments are JSON."""
        written = self._probe.written_call
        for marker in end_markers:
            written = written.partition(marker)[0]
        for separators in ((", ", ": "), (",", ":")):
            call = written.replace(
                json.dumps(PROBE_ARGUMENTS, separators=separators), "<ARGUMENTS>"
            )
            if call.count(PROBE_NAME) == 1 and "<ARGUMENTS>" in call.partition(PROBE_NAME)[2]:
                return CallFormat(call.replace(PROBE_NAME, "<NAME>"), openers=())
        return None

    def _try_to_render(self, turns: list[Turn], **options: Any) -> str:
        try:
            return self._tokenizer.render_chat(turns, **options)
        except ChatTemplateError:
            return ""
