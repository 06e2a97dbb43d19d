"""What a client asks the model for, whichever protocol it came by.

The fields are those of OpenAI's API and vLLM's extensions to it, so their adapters decode straight
into these types. An adapter for another protocol converts.
"""

from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct

from kvferry.config.bounds import NonNegativeInt, PositiveInt
from kvferry.gateway.http.errors import ApiError

Probability = Annotated[float, Meta(ge=0, le=1)]
Temperature = Annotated[float, Meta(ge=0, le=2)]
TopK = Annotated[int, Meta(ge=-1, le=2**53)]
Priority = Annotated[int, Meta(ge=-(2**31), lt=2**31)]
ShortText = Annotated[str, Meta(max_length=1024)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
TopCount = Annotated[int, Meta(ge=0, le=20)]
Json = dict[str, Any]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ToolName = Annotated[str, Meta(pattern=r"^[\w.-]{1,128}\Z")]
EncodingFormat = Literal["float", "base64"]
Truncation = Annotated[int, Meta(ge=-1, le=2**53)]

_BYTES_AS_OBJECTS = 10
"""The memory that one byte of JSON takes once it is decoded."""


class SamplingFields(Struct, kw_only=True):
    """The sampling fields that a model's generation_config may give defaults for."""

    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: TopK | None = None
    min_p: Probability | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None


class JsonSchema(Struct):
    schema: Json | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class GenerationRequest(SamplingFields, kw_only=True):
    model: str | None = None
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: Annotated[dict[str, Bias], Meta(max_length=1024)] = {}
    response_format: ResponseFormat | None = None
    stream: bool = False
    seed: int | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    min_tokens: NonNegativeInt = 0
    stop: ShortText | Annotated[list[ShortText], Meta(max_length=64)] = []
    stop_token_ids: Annotated[list[NonNegativeInt], Meta(max_length=1024)] = []
    ignore_eos: bool = False
    priority: Priority = 0
    cache_salt: ShortText | None = None

    is_embedding: ClassVar[bool] = False

    @property
    def stop_strings(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop]

    @property
    def must_call(self) -> bool:
        return False

    @property
    def needs_grammar(self) -> bool:
        return self.must_call or bool(self.response_format and self.response_format.type != "text")

    @property
    def has_grammar(self) -> bool:
        """Unlike `needs_grammar`, this counts a grammar that an engine may ignore."""
        return self.needs_grammar

    @property
    def has_variables(self) -> bool:
        """A template variable can make rendering slow, however small the body is."""
        return False

    @property
    def hides_reasoning(self) -> bool:
        return False

    def drop_input(self) -> int:
        """Free the input once it is tokenized. Returns about how many bytes are still held."""
        self.response_format = None
        return _BYTES_AS_OBJECTS * len(msgspec.json.encode(self))


class TextRequest(GenerationRequest, kw_only=True):
    prompt: str | list[int | str | list[int]]
    add_special_tokens: bool = True
    logprobs: TopCount | bool | None = None

    def drop_input(self) -> int:
        self.prompt = ""
        return super().drop_input()

    @property
    def top_count(self) -> int | None:
        return None if self.logprobs is None or self.logprobs is False else int(self.logprobs)


class EmbeddingRequest(TextRequest, kw_only=True):
    """Each prompt is embedded, and nothing is sampled."""

    encoding_format: EncodingFormat = "float"
    dimensions: PositiveInt | None = None
    truncate_prompt_tokens: Truncation | None = None
    """How many tokens to keep of a longer prompt. -1 keeps as many as the model takes."""
    use_activation: bool | None = None
    """vLLM's word for scaling to unit length. It has to agree with the model."""
    normalize: bool | None = None
    """Its earlier name."""

    is_embedding: ClassVar[bool] = True


class Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class Function(Struct, omit_defaults=True):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class CustomGrammar(Struct):
    syntax: Literal["lark", "regex"]
    definition: str


class CustomFormat(Struct):
    type: Literal["text", "grammar"]
    grammar: CustomGrammar | None = None


class Custom(Struct):
    name: ToolName
    description: str | None = None
    format: CustomFormat | None = None


class FunctionTool(Struct, tag="function"):
    function: Function

    @property
    def name(self) -> str:
        return self.function.name

    @property
    def is_strict(self) -> bool:
        return bool(self.function.strict)


class CustomTool(Struct, tag="custom"):
    custom: Custom

    @property
    def name(self) -> str:
        return self.custom.name

    @property
    def is_strict(self) -> bool:
        grammar = self.custom.format and self.custom.format.grammar
        return bool(grammar and grammar.syntax == "regex")


Tool = FunctionTool | CustomTool


class Allowed(Struct):
    mode: Literal["auto", "required"]
    tools: Annotated[list[Tool], Meta(max_length=512)]


class AllowedTools(Struct, tag="allowed_tools"):
    allowed_tools: Allowed


class CalledFunction(Struct):
    name: str
    arguments: str | Json | None = None

    def parsed(self) -> Any:
        """Templates want an object. A call that `max_tokens` cut short stays as it was written."""
        if not (isinstance(self.arguments, str) and self.arguments):
            return self.arguments or {}
        try:
            return msgspec.json.decode(self.arguments)
        except msgspec.DecodeError:
            return self.arguments


class CalledCustom(Struct):
    name: str
    input: str


class ToolCall(Struct):
    function: CalledFunction | None = None
    custom: CalledCustom | None = None
    id: str | None = None


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[Part | str] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    function_call: CalledFunction | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    prefix: bool | None = None

    @property
    def calls(self) -> list[ToolCall]:
        """A conversation may have begun under OpenAI's older API, with a `function_call`."""
        return self.tool_calls or ([ToolCall(self.function_call)] if self.function_call else [])


class ChatRequest(GenerationRequest, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    add_special_tokens: bool = False
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Json = {}
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: Annotated[list[Tool], Meta(max_length=512)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    reasoning_effort: Effort | None = None

    @property
    def must_call(self) -> bool:
        choice = self.tool_choice
        mode = choice.allowed_tools.mode if isinstance(choice, AllowedTools) else choice
        return mode not in ("auto", "none")

    @property
    def names_one_tool(self) -> bool:
        return isinstance(self.tool_choice, Tool)

    @property
    def has_grammar(self) -> bool:
        if isinstance(choice := self.tool_choice, AllowedTools):
            return self.needs_grammar or bool(choice.allowed_tools.tools)
        return self.needs_grammar or (choice == "auto" and any(t.is_strict for t in self.tools))

    @property
    def hides_reasoning(self) -> bool:
        return not self.include_reasoning

    @property
    def has_variables(self) -> bool:
        return bool(self.chat_template_kwargs)

    def drop_input(self) -> int:
        self.messages, self.chat_template_kwargs = [], {}
        return super().drop_input()

    @property
    def continues(self) -> bool:
        """`prefix` is LiteLLM's word for it, and Mistral's and DeepSeek's."""
        return self.continue_final_message or bool(self.messages[-1].prefix)

    @property
    def top_count(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        return self.top_logprobs if self.logprobs else None


def fields_of(source: Struct, shape: type[Struct]) -> Json:
    """The values of those fields of `shape` that `source` has too."""
    return {
        name: getattr(source, name) for name in shape.__struct_fields__ if hasattr(source, name)
    }
