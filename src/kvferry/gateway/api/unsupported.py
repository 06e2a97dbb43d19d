"""Other servers' fields that would change the answer. Fields that nobody knows are ignored."""

from typing import Any, TypeVar

from msgspec import Struct

from kvferry.gateway.generation_request import Json
from kvferry.gateway.http.body_reader import parse
from kvferry.gateway.http.errors import ApiError

S = TypeVar("S", bound=Struct)

# Each field is listed with its neutral values, which are accepted.
_OPENAI: dict[str, tuple[Any, ...]] = {
    "audio": (),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "reasoning_effort": (),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
    "verbosity": ("medium",),
    "web_search_options": (),
}
_VLLM: dict[str, tuple[Any, ...]] = {
    "allowed_token_ids": (),
    "bad_words": ([],),
    "chat_template": (),
    "documents": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_whitespace_pattern": (),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "lora_request": (),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "repetition_detection": (),
    "return_tokens_as_token_ids": (False,),
    "skip_special_tokens": (True,),
    "structural_tag": (),
    "structured_outputs": ({},),
    "thinking_token_budget": (-1,),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
}
_SGLANG: dict[str, tuple[Any, ...]] = {
    "custom_logit_processor": (),
    "custom_params": ({},),
    "ebnf": ("",),
    "json_schema": ("",),
    "lora_path": ("",),
    "no_stop_trim": (False,),
    "regex": ("",),
    "separate_reasoning": (True,),
    "session_params": ({},),
    "stop_regex": ([], ""),
}
_LLAMA_CPP: dict[str, tuple[Any, ...]] = {
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "grammar": ("",),
    "lora": ([],),
    "mirostat": (0,),
    "n_predict": (-1,),
    "reasoning_budget": (-1,),
    "repeat_penalty": (1,),
    "thinking_budget_tokens": (-1,),
    "top_n_sigma": (-1, 0),
    "typical_p": (1,),
    "xtc_probability": (0,),
}
_UNSUPPORTED = _OPENAI | _VLLM | _SGLANG | _LLAMA_CPP
UNSUPPORTED_FIELDS = frozenset({*_UNSUPPORTED, "best_of"})


def parse_supported(content: Json, body_type: type[S]) -> S:
    refuse_unsupported(content, body_type)
    return parse(content, body_type)


def refuse_unsupported(content: Json, body_type: type[Struct]) -> None:
    unsupported = _UNSUPPORTED | {"best_of": (1, content.get("n"))}  # The best n of n are all n.
    for name in sorted(content.keys() & unsupported.keys()):
        if name not in body_type.__struct_fields__ and content[name] not in unsupported[name]:
            message = f"{name} isn't supported on this route. Leave it out."
            raise ApiError(400, message, param=name, code="unsupported_parameter")
