"""The bodies of completion requests."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from kvferry.gateway.errors import ApiError
from kvferry.protocol.bounds import NonNegativeInt, PositiveInt

Probability = Annotated[float, Meta(ge=0, le=1)]
StopString = Annotated[str, Meta(max_length=1024)]


class Knobs(Struct, kw_only=True):
    """The sampling fields that a model's generation_config may give defaults for."""

    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Probability | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**53)] | None = None
    min_p: Probability | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None


class StreamOptions(Struct):
    include_usage: bool | None = None


class Body(Knobs, kw_only=True):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    seed: int | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    min_tokens: NonNegativeInt = 0
    stop: StopString | Annotated[list[StopString], Meta(max_length=64)] = []
    stop_token_ids: Annotated[list[NonNegativeInt], Meta(max_length=1024)] = []
    ignore_eos: bool = False
    priority: Annotated[int, Meta(ge=-(2**31), lt=2**31)] = 0
    cache_salt: str | None = None
    return_token_ids: bool = False

    @property
    def stop_strings(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop]

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)


class TextBody(Body, kw_only=True):
    prompt: str | list[int | str | list[int]]
    add_special_tokens: bool = True


class Part(Struct):
    type: str
    text: str | None = None


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[Part] | None = None
    name: str | None = None
    tool_calls: list[Any] | None = None


class ChatBody(Body, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    add_special_tokens: bool = False
    add_generation_prompt: bool = True
    continue_final_message: bool = False


# Fields of OpenAI's and vLLM's that would change the answer, with the values that change nothing.
# Fields known neither here nor above are ignored.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "documents": ([],),
    "echo": (False,),
    "frequency_penalty": (0,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "logit_bias": ({},),
    "logits_processors": ([],),
    "lora_request": (),
    "modalities": (["text"],),
    "n": (1,),
    "presence_penalty": (0,),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "reasoning_effort": (),
    "response_format": ({"type": "text"},),
    "skip_special_tokens": (True,),
    "structured_outputs": ({},),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "web_search_options": (),
}


def refuse_unsupported(content: dict[str, Any]) -> None:
    for name, value in content.items():
        # `logprobs: 0` asks for the chosen token's, and 0 == False.
        asks_logprobs = name == "logprobs" and value is not False
        if asks_logprobs or (name in _UNSUPPORTED and value not in _UNSUPPORTED[name]):
            message = f"{name} isn't supported by this server. Leave it out."
            raise ApiError(400, message, param=name, code="unsupported_parameter")
