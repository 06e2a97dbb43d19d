"""The markup of each family of models, under the name that vLLM gives its parser."""

from dataclasses import replace

from kvferry.gateway.parsers.formats import (
    CallFormat,
    LiteralArguments,
    ReasoningFormat,
    TaggedArguments,
)

_NOT_STRINGS = ("integer", "number", "boolean", "array", "object", "null")
_JSON_CALL = '{"name": "<NAME>", "arguments": <ARGUMENTS>}'

HERMES = CallFormat(
    f"<tool_call>\n{_JSON_CALL}\n</tool_call>",
    openers=("<tool_call>",),
    closer="</tool_call>",
    between="\n",
)

_QWEN_XML = replace(
    HERMES,
    call="<tool_call>\n<function=<NAME>>\n<ARGUMENTS></function>\n</tool_call>",
    arguments=TaggedArguments("<parameter=<KEY>>\n<VALUE>\n</parameter>\n"),
)
# Qwen3-Coder often leaves the first tag out.
_QWEN_UNANNOUNCED = replace(
    _QWEN_XML,
    call=_QWEN_XML.call.removeprefix("<tool_call>\n"),
    openers=("<function=",),
    opener_is_text=True,
)

_GLM45 = replace(
    HERMES,
    call="<tool_call><NAME>\n<ARGUMENTS></tool_call>",
    arguments=TaggedArguments("<arg_key><KEY></arg_key>\n<arg_value><VALUE></arg_value>\n"),
)
_GLM47 = replace(
    HERMES,
    call="<tool_call><NAME><ARGUMENTS></tool_call>",
    arguments=TaggedArguments("<arg_key><KEY></arg_key><arg_value><VALUE></arg_value>"),
    between="",
)

_GEMMA4 = CallFormat(
    "<|tool_call>call:<NAME><ARGUMENTS><tool_call|>",
    openers=("<|tool_call>",),
    closer="<tool_call|>",
    arguments=LiteralArguments("{}", ":", ",", raw_quote='<|"|>'),
)

# Its chat template puts the recipient before the channel, and its models put it after.
_HARMONY_AS_WRITTEN = CallFormat(
    "<|channel|>commentary to=functions.<NAME> <|constrain|>json<|message|><ARGUMENTS><|call|>",
    openers=(),
    between="<|start|>assistant",
)
HARMONY_CALLS = replace(
    _HARMONY_AS_WRITTEN,
    call=" to=functions.<NAME><|channel|>commentary json<|message|><ARGUMENTS><|call|>",
    also=(_HARMONY_AS_WRITTEN,),
)

# ruff: noqa: RUF001 - DeepSeek's markers are spelt with a full-width bar.
_DEEPSEEK_V31 = CallFormat(
    "<｜tool▁call▁begin｜><NAME><｜tool▁sep｜><ARGUMENTS><｜tool▁call▁end｜>",
    openers=("<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>"),
    closer="<｜tool▁call▁end｜>",
    before="<｜tool▁calls▁begin｜>",
    after="<｜tool▁calls▁end｜>",
)
_DEEPSEEK_V3 = replace(
    _DEEPSEEK_V31,
    call="<｜tool▁call▁begin｜>function<｜tool▁sep｜><NAME>\n```json\n<ARGUMENTS>\n```<｜tool▁call▁end｜>",
    between="\n",
)


def _dsml(section: str, prefix: str = "｜DSML｜") -> CallFormat:
    return CallFormat(
        f'<{prefix}invoke name="<NAME>">\n<ARGUMENTS></{prefix}invoke>\n',
        openers=(f"<{prefix}{section}>", f"<{prefix}invoke"),
        closer=f"</{prefix}invoke>",
        before=f"<{prefix}{section}>\n",
        after=f"</{prefix}{section}>",
        arguments=TaggedArguments(
            f'<{prefix}parameter name="<KEY>" string="<TYPE>"><VALUE></{prefix}parameter>\n',
            {"string": "true"} | dict.fromkeys(_NOT_STRINGS, "false"),
        ),
    )


_KIMI_K2 = CallFormat(
    "<|tool_call_begin|>functions.<NAME>:<ID><|tool_call_argument_begin|><ARGUMENTS><|tool_call_end|>",
    openers=("<|tool_calls_section_begin|>", "<|tool_call_begin|>"),
    closer="<|tool_call_end|>",
    before="<|tool_calls_section_begin|>",
    after="<|tool_calls_section_end|>",
    ids="kimi",
)
_KIMI_K2_LOOSELY = tuple(
    replace(_KIMI_K2, call=_KIMI_K2.call.replace("functions.", prefix))
    for prefix in ("\nfunctions.", "")
)
_KIMI_K3 = CallFormat(
    '<|open|>call tool="<NAME>" index="<ID>"<|sep|><ARGUMENTS><|close|>call<|sep|>',
    openers=("<|open|>tools<|sep|>", "<|open|>call"),
    closer="<|close|>call<|sep|>",
    before="<|open|>tools<|sep|>",
    after="<|close|>tools<|sep|>",
    arguments=TaggedArguments(
        '<|open|>argument key="<KEY>" type="<TYPE>"<|sep|><VALUE><|close|>argument<|sep|>',
        {type: type for type in ("string", *_NOT_STRINGS)} | {"integer": "number"},
    ),
    first_index=1,
)

_LLAMA3 = CallFormat(
    '{"name": "<NAME>", "parameters": <ARGUMENTS>}',
    openers=("<|python_tag|>",),
    before="<|python_tag|>",
    between="; ",
    may_skip_opener=True,
    sign="<|start_header_id|>",
)
_LLAMA4_MARKERS = ("<|python_start|>", "<|python_end|>")
_LLAMA4 = replace(
    _LLAMA3,
    openers=_LLAMA4_MARKERS,
    before="<|python_start|><|python_end|>",
    between="",
    silent=_LLAMA4_MARKERS,
    sign="<|header_start|>",
)
_LLAMA4_PYTHONIC = replace(
    _LLAMA4,
    call="<NAME><ARGUMENTS>",
    before="[",
    between=", ",
    after="]",
    arguments=LiteralArguments("()", "=", ", "),
)

_MISTRAL = CallFormat(
    "[TOOL_CALLS]<NAME>[ARGS]<ARGUMENTS>", openers=("[TOOL_CALLS]",), ids="mistral"
)
_MISTRAL_WITH_IDS = replace(_MISTRAL, call="[TOOL_CALLS]<NAME>[CALL_ID]<ID>[ARGS]<ARGUMENTS>")
_MISTRAL_LIST = replace(_MISTRAL, call=_JSON_CALL, before="[TOOL_CALLS][", between=", ", after="]")
_MISTRAL_SPACED_LIST = replace(_MISTRAL_LIST, before="[TOOL_CALLS] [")
_MISTRALS = (_MISTRAL_LIST, _MISTRAL_SPACED_LIST, _MISTRAL, _MISTRAL_WITH_IDS)

CALLS: dict[str, tuple[CallFormat, ...]] = {
    "hermes": (HERMES,),
    "qwen3_xml": (replace(_QWEN_XML, sign="<think>"),),
    "qwen3_coder": (replace(_QWEN_XML, also=(_QWEN_UNANNOUNCED,)),),
    "glm45": (_GLM45,),
    "glm47": (_GLM47,),
    "gemma4": (_GEMMA4,),
    "openai": (HARMONY_CALLS,),
    "deepseek_v3": (_DEEPSEEK_V3,),
    "deepseek_v31": (_DEEPSEEK_V31,),
    "deepseek_v32": (_dsml("function_calls"),),
    "deepseek_v4": (_dsml("tool_calls"),),
    "deepseek_v41": (_dsml("calls", "｜DSML｜ "),),
    "kimi_k2": (replace(_KIMI_K2, also=_KIMI_K2_LOOSELY),),
    "kimi_k3": (_KIMI_K3,),
    "llama3_json": (_LLAMA3,),
    "llama4_json": (replace(_LLAMA4, also=(_LLAMA4_PYTHONIC,)),),
    "llama4_pythonic": (replace(_LLAMA4_PYTHONIC, also=(_LLAMA4,)),),
    "mistral": tuple(
        replace(own, also=tuple(other for other in _MISTRALS if other is not own))
        for own in _MISTRALS
    ),
}
"""Where a name has several formats, the chat template decides between them."""

HARMONY = ReasoningFormat(
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    answer_opener="<|channel|>final<|message|>",
)

REASONING = {
    "openai_gptoss": HARMONY,
    "gemma4": ReasoningFormat("<|channel>thought", "<channel|>", may_recur=True),
    "kimi_k3": ReasoningFormat(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        answer_opener="<|open|>response<|sep|>",
        answer_closer="<|close|>response<|sep|>",
        turn_closer="<|close|>message<|sep|>",
    ),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "qwen3": ReasoningFormat("<think>", "</think>"),
    "deepseek_r1": ReasoningFormat("<think>", "</think>", may_skip_opener=True),
}
