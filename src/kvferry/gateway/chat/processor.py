"""From a chat to its prompt, its grammar, and a parser for its answers."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypedDict

from kvferry.gateway.chat.formats import BY_RESPONSE_TEMPLATE, ChatFormats
from kvferry.gateway.chat.prompt import Prompt, render_prompt
from kvferry.gateway.chat.schema_check import SchemaCheck
from kvferry.gateway.chat.tools import as_function, callable_tools, for_template
from kvferry.gateway.generation_request import (
    AllowedTools,
    ChatRequest,
    CustomTool,
    GenerationRequest,
    Tool,
)
from kvferry.gateway.http.errors import ApiError
from kvferry.gateway.parsers.config import ParserConfig, Position, ToolSpec
from kvferry.gateway.parsers.grammar.json_form import make_json_form
from kvferry.gateway.parsers.grammar.lark import UnenforceableError
from kvferry.gateway.parsers.grammar.output import json_grammar, make_grammar
from kvferry.gateway.parsers.output_parser import FormatParser, OutputParser
from kvferry.gateway.parsers.response_template import ResponseTemplateParser
from kvferry.gateway.parsers.schema import Schema, closed, simplified
from kvferry.models.settings import ModelSettings
from kvferry.models.tokenizer import Tokenizer
from kvferry.protocol.types import JsonForm

_ANY_OBJECT = {"type": "object"}
_PARSED_PROMPT_CHARACTERS = 4096
"""How much of the prompt a response_template is shown. It needs only the last turn's header."""


@dataclass(frozen=True)
class ParserFactory:
    """Makes an output parser for each choice of one request."""

    make_parser: Callable[[bool], OutputParser] = lambda _: FormatParser(ParserConfig())
    """Its argument is whether the tokens are the model's own, not made from an upstream's text."""
    markers: Mapping[int, str] = field(default_factory=dict)


class Constraint(TypedDict, total=False):
    """The fields of `SamplingParams` that constrain the output."""

    grammar: str | None
    grammar_is_optional: bool
    json_form: JsonForm | None
    markers: frozenset[int]


@dataclass(frozen=True)
class ProcessedChat:
    prompt: Prompt
    parsers: ParserFactory
    constraint: Constraint


class ChatProcessor:
    def __init__(
        self, tokenizer: Tokenizer, settings: ModelSettings, end_tokens: Collection[int] = ()
    ) -> None:
        self._tokenizer = tokenizer
        self._formats = formats = ChatFormats(tokenizer, settings)
        self._other_ends = set(end_tokens) - tokenizer.eos_token_ids
        self._has_own_calls = formats.calls_name == BY_RESPONSE_TEMPLATE
        self._grammar_calls, self._grammar_tokens = formats.calls, formats.markers
        if self._has_own_calls and not formats.calls:
            ends = [tokenizer.token_bytes(token).decode(errors="replace") for token in end_tokens]
            self._grammar_calls = written = formats.format_as_written(list(filter(None, ends)))
            self._grammar_tokens = tokenizer.added_tokens(written.call if written else "")
            self._grammar_tokens |= formats.markers

    def process(self, request: ChatRequest, schema_check: SchemaCheck) -> ProcessedChat:
        formats, tools = self._formats, callable_tools(request)
        if tools and not (formats.calls or (self._has_own_calls and formats.traits.lists_tools)):
            message = (
                "This model's chat template has tool calls in a form that this server doesn't "
                "know. Leave tools out, or serve it with --tool-call-parser."
            )
            raise ApiError(400, message, param="tools", code="unsupported_parameter")
        prompt, answer = (
            render_prompt(request, self._tokenizer, formats),
            _answer_schema(request, schema_check),
        )
        if request.continues and request.needs_grammar:
            param = "continue_final_message" if request.continue_final_message else "prefix"
            message = f"{param} can't go with response_format or a forced tool call."
            raise ApiError(400, message, param=param)
        config = ParserConfig(
            formats.reasoning,
            prompt.position,
            formats.calls if tools else None,
            {tool.name: _tool_spec(tool, request, schema_check) for tool in tools},
            only_these_tools=isinstance(request.tool_choice, AllowedTools),
            only_one_call=not request.parallel_tool_calls or request.names_one_tool,
            is_json=answer is not None,
            takes_json_arguments=request.needs_grammar,
        )
        constraint = (
            self._constraint(request, config, answer, schema_check)
            if request.has_grammar
            else Constraint()
        )
        parsers = self._parsers(request, prompt, config)
        constraint["markers"] = frozenset(parsers.markers)
        return ProcessedChat(prompt, parsers, constraint)

    def _constraint(
        self,
        request: ChatRequest,
        config: ParserConfig,
        answer: Schema | None,
        schema_check: SchemaCheck,
    ) -> Constraint:
        if config.tools and self._has_own_calls:
            if not request.needs_grammar:
                return Constraint()
            if not self._grammar_calls:
                message = (
                    "This model's calls are read by its response_template, from which no grammar "
                    "can be made. So tools go only with tool_choice auto, and no response_format."
                )
                raise ApiError(400, message, param="tool_choice", code="unsupported_parameter")
            config = replace(config, calls=self._grammar_calls, only_one_call=True)
            if not self._formats.calls and request.must_call:  # It has any reasoning markers in it.
                config = replace(config, position=Position.ANSWER_START, reasoning=None)
        answer = None if request.must_call else answer
        try:
            grammar = make_grammar(
                config,
                answer,
                self._grammar_tokens,
                allows_text=not request.needs_grammar,
                end_tokens=self._other_ends,
            )
            is_all_json = not (config.calls and config.calls.arguments)
            if is_all_json or not (why := schema_check.why_refused(grammar)):
                if not request.needs_grammar:
                    return Constraint(grammar=grammar, grammar_is_optional=True)
                form = make_json_form(config, answer, is_streamed=request.stream)
                return Constraint(grammar=grammar, json_form=form)
        except UnenforceableError as error:
            why = str(error)
        raise ApiError(400, f"The tools' parameters can't be enforced: {why}", param="tools")

    def _parsers(self, request: ChatRequest, prompt: Prompt, config: ParserConfig) -> ParserFactory:
        formats = self._formats
        has_own = self._has_own_calls if config.tools else not config.is_json
        if formats.response_markup and has_own:
            markup = formats.response_markup
            tools = [{"type": "function", "function": one} for one in for_template(request)]
            make = partial(self._tokenizer.response_parser, tools=tools)
            tail = prompt.text[-_PARSED_PROMPT_CHARACTERS - len(prompt.prefill) :]
            return ParserFactory(
                lambda _: ResponseTemplateParser(config, make, tail, prompt.prefill),
                {id: text for text, id in formats.markers.items() if text in markup},
            )
        markup = "\n".join(config.markup)
        markers = {id: text for text, id in formats.markers.items() if text in markup}
        tokens = frozenset(markers.values())
        return ParserFactory(
            lambda is_exact: FormatParser(config, tokens if is_exact else frozenset()), markers
        )


def text_constraint(request: GenerationRequest, schema_check: SchemaCheck) -> Constraint:
    if (schema := _answer_schema(request, schema_check)) is None:
        return Constraint()
    form = make_json_form(ParserConfig(), schema, is_streamed=request.stream)
    return Constraint(grammar=json_grammar(schema), json_form=form)


def _answer_schema(request: GenerationRequest, schema_check: SchemaCheck) -> Schema | None:
    format = request.response_format
    if not format or format.type == "text":
        return None
    if format.type == "json_object":
        return _ANY_OBJECT
    if not format.json_schema or format.json_schema.schema is None:
        message = "A response_format of the type json_schema needs json_schema.schema."
        raise ApiError(400, message, param="response_format")
    schema = format.json_schema.schema
    return _usable(schema, schema_check, "The schema in response_format", "response_format")


def _tool_spec(tool: Tool, request: ChatRequest, schema_check: SchemaCheck) -> ToolSpec:
    function, is_custom = as_function(tool), isinstance(tool, CustomTool)
    given = function.parameters or {"properties": {}}
    if not (tool.is_strict or request.needs_grammar):
        return ToolSpec(given, is_custom)
    schema = closed(given | _ANY_OBJECT)
    usable = _usable(schema, schema_check, f"The parameters of the tool {function.name}", "tools")
    return ToolSpec(given, is_custom, usable, None if request.needs_grammar else schema)


def _usable(schema: Schema, schema_check: SchemaCheck, what: str, param: str) -> Schema:
    if why := schema_check.why_unusable(schema := simplified(schema)):
        raise ApiError(400, f"{what} can't be enforced: {why}", param=param)
    return schema
