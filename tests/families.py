"""Each family of models as its real chat template, and a small tokenizer that has its markers."""
# ruff: noqa: RUF001

import json
from dataclasses import dataclass, field, replace
from pathlib import Path

from tests.templates import template

CODE = 'def f(x):\n    if x < 1 and "a\\n" != \'}\':\n        return "</b> ü 渡"\n'
PARAMETERS = {
    "type": "object",
    "properties": {
        "code": {"type": "string"},
        "count": {"type": "integer"},
        "dry": {"type": "boolean"},
        "options": {"$ref": "#/$defs/options"},
        "ratio": {"type": "number"},
        "zip": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    },
    "required": ["code", "count"],
    "$defs": {
        "options": {
            "type": "object",
            "properties": {
                "mode": {"enum": ["fast", "7"]},
                "tags": {"type": "array", "items": {"type": ["string", "integer", "null"]}},
            },
        }
    },
}
NO_PARAMETERS = {"type": "object", "properties": {}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Do.", "parameters": parameters}}
    for name, parameters in (("run_code", PARAMETERS), ("get-tide", NO_PARAMETERS))
]
ARGUMENTS = {
    "code": CODE,
    "count": -3,
    "dry": True,
    "options": {"mode": "7", "tags": ["a, b", 2, None]},
    "ratio": 0.25,
    "zip": "10115",
}
CALLS = [("run_code", ARGUMENTS), ("get-tide", {})]
QUESTION = [{"role": "user", "content": "Go."}]
REASONING, TEXT = "Two steps.\n\nFirst a < b.", "On it: [1]"


@dataclass(frozen=True)
class Family:
    template: str
    parsers: tuple[str, str | None]
    """Those that should be chosen for calls and for reasoning."""
    special: str
    """The first ends a turn."""
    ordinary: str = ""
    """Added tokens that the real tokenizer doesn't flag as special."""
    other_ends: str = ""
    variables: dict = field(default_factory=dict)
    reasons: bool = True
    """Whether its template writes reasoning. These three say what a turn with calls can hold."""
    has_text: bool = True
    calls: int = 2
    wants_json_text: bool = False
    call_id: str = "abcdefgh{index}"
    response_template: dict | None = None

    @property
    def message(self):
        return (REASONING * self.reasons, TEXT * self.has_text, CALLS[: self.calls])

    def save(self, folder, context=16384):
        """As a model's folder without weights, which is enough for `remote` and `sim`."""
        from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
        from transformers import TokenizersBackend

        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=330, initial_alphabet=alphabet, show_progress=False
        )
        # Some of its tokens then span the edge of a tag or of a value.
        sample = json.dumps(ARGUMENTS) + ">\n<parameter=a>\n1\n</parameter>\n</function>\n" * 2
        backend.train_from_iterator([sample, REASONING], trainer)
        special = self.special.split()
        backend.add_special_tokens(["<s>", *special, *self.other_ends.split()])
        backend.add_tokens(self.ordinary.split())
        tokenizer = TokenizersBackend(
            tokenizer_object=backend, bos_token="<s>", eos_token=special[0]
        )
        is_inline = "{{" in self.template
        tokenizer.chat_template = self.template if is_inline else template(self.template)
        tokenizer.response_template = self.response_template
        tokenizer.save_pretrained(folder)
        ends = tokenizer.convert_tokens_to_ids([special[0], *self.other_ends.split()])
        config = {"vocab_size": len(tokenizer), "max_position_embeddings": context}
        Path(folder, "config.json").write_text(json.dumps(config))
        Path(folder, "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
        return tokenizer

    def output(self, tokenizer, message=None):
        """The tokens that a model would write for that message, by its template alone."""
        reasoning, text, calls = message or self.message
        turn = {"role": "assistant", "content": text}
        turn |= {"reasoning_content": reasoning} if reasoning else {}
        for index, (name, arguments) in enumerate(calls):
            given = json.dumps(arguments, ensure_ascii=False) if self.wants_json_text else arguments
            call = {"type": "function", "function": {"name": name, "arguments": given}}
            turn.setdefault("tool_calls", []).append(
                call | {"id": self.call_id.format(index=index)}
            )

        def render(turns, **options):
            options |= self.variables | {"tools": TOOLS, "tokenize": False}
            return tokenizer.apply_chat_template(turns, **options)

        prompt, whole = render(QUESTION, add_generation_prompt=True), render([*QUESTION, turn])
        assert whole.startswith(prompt), (prompt[-60:], whole[len(prompt) - 60 :])
        tokens = tokenizer.encode(whole.removeprefix(prompt), add_special_tokens=False)
        ends = tokenizer.convert_tokens_to_ids([*self.other_ends.split(), tokenizer.eos_token])
        end = next((index for index, token in enumerate(tokens) if token in ends), len(tokens))
        return [*tokens, ends[0]][: end + 1]


_THINK = "<think> </think>"
_QWEN = Family(
    "trl/qwen3",
    ("hermes", "qwen3"),
    "<|im_end|> <|im_start|> <|vision_start|>",
    f"{_THINK} <tool_call> </tool_call> <tool_response> </tool_response> <|fim_prefix|>",
)
_GLM = Family(
    "trl/glm4moe",
    ("glm45", "qwen3"),
    "<|endoftext|> [gMASK] <sop> <|system|> <|assistant|>",
    f"{_THINK} <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value> /nothink",
    other_ends="<|observation|> <|user|>",
)
_GEMMA = Family(
    "trl/gemma4_v5",
    ("gemma4", "gemma4"),
    '<eos> <|turn> <|channel> <channel|> <|tool_call> <tool_call|> <|"|> <|tool> <tool|> '
    "<tool_response|> <|think|>",
    "<b> <h1>",
    other_ends="<turn|> <|tool_response>",
    variables={"enable_thinking": True},
)
_DEEPSEEK = Family(
    "trl/deepseekv3_v5",
    ("deepseek_v31", "qwen3"),
    "<｜end▁of▁sentence｜>",
    f"{_THINK} <｜User｜> <｜Assistant｜> <｜tool▁calls▁begin｜> "
    "<｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁output▁begin｜> "
    "<｜tool▁output▁end｜> <｜tool▁calls▁end｜> <｜tool▁sep｜> ｜DSML｜",
    reasons=False,
    wants_json_text=True,
)
_DSML = replace(_DEEPSEEK, reasons=True, wants_json_text=False, variables={"thinking": True})
_LLAMA = Family(
    "trl/llama3_1",
    ("llama3_json", None),
    "<|eot_id|> <|start_header_id|> <|end_header_id|> <|python_tag|>",
    other_ends="<|eom_id|>",
    reasons=False,
    has_text=False,
    calls=1,
)
_MISTRAL = Family(
    "trl/mistral_medium_3_5",
    ("mistral", "mistral"),
    "</s> [INST] [/INST] [TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK] [AVAILABLE_TOOLS] "
    "[/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [SYSTEM_PROMPT] [/SYSTEM_PROMPT]",
)
_CPP = "llama-cpp-python"

FAMILIES = {
    "qwen2.5": replace(
        _QWEN,
        template="trl/qwen2_5",
        parsers=("hermes", None),
        ordinary="<tool_call> </tool_call>",
        reasons=False,
    ),
    "qwen3": _QWEN,
    "qwen3-coder": replace(
        _QWEN, template="trl/qwen3_coder", parsers=("qwen3_coder", "qwen3"), reasons=False
    ),
    "qwen3.5": replace(_QWEN, template="trl/qwen3_5_think", parsers=("qwen3_xml", "qwen3")),
    "qwen3.8": replace(_QWEN, template="trl/qwen3_8", parsers=("qwen3_xml", "qwen3")),
    "gpt-oss": Family(
        "trl/gptoss",
        ("openai", "openai_gptoss"),
        "<|return|> <|start|> <|end|> <|message|> <|channel|> <|constrain|>",
        other_ends="<|call|>",
        has_text=False,
        calls=1,
    ),
    "gemma4": _GEMMA,
    "glm4.5": _GLM,
    "glm4.7": replace(_GLM, template="trl/glm4_7", parsers=("glm47", "qwen3")),
    "glm5.3": replace(_GLM, template="trl/glm5_3", parsers=("glm47", "qwen3")),
    "deepseek-v3": replace(
        _DEEPSEEK, template="trl/deepseekv3_v4", parsers=("deepseek_v3", "qwen3")
    ),
    "deepseek-v3.1": _DEEPSEEK,
    "deepseek-v3.2": replace(
        _DSML, template=f"{_CPP}/deepseek-ai-DeepSeek-V3.2", parsers=("deepseek_v32", "qwen3")
    ),
    "deepseek-v4": replace(
        _DSML, template=f"{_CPP}/deepseek-ai-DeepSeek-V4", parsers=("deepseek_v4", "qwen3")
    ),
    "deepseek-v4.1": replace(
        _DSML, template="trl/deepseekv4_1_flash", parsers=("deepseek_v41", "qwen3")
    ),
    "kimi-k2": Family(
        f"{_CPP}/moonshotai-Kimi-K2",
        ("kimi_k2", None),
        "<|im_end|> <|im_user|> <|im_assistant|> <|im_system|> <|im_middle|>",
        "<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> "
        "<|tool_call_argument_begin|> <|tool_call_end|>",
        reasons=False,
    ),
    "kimi-k3": Family(
        f"{_CPP}/Kimi-K3", ("kimi_k3", "kimi_k3"), "<|end_of_msg|> <|open|> <|close|> <|sep|>"
    ),
    "llama3.1": _LLAMA,
    "llama4": Family(
        "axolotl/llama4",
        ("llama4_json", None),
        "<|eot|> <|header_start|> <|header_end|> <|python_start|> <|python_end|>",
        other_ends="<|eom|>",
        reasons=False,
    ),
    "mistral-nemo": replace(
        _MISTRAL,
        template=f"{_CPP}/mistralai-Mistral-Nemo-Instruct-2407",
        reasons=False,
        has_text=False,
    ),
    "mistral-small-3.2": replace(
        _MISTRAL,
        template=f"{_CPP}/Mistral-Small-3.2-24B-Instruct-2506",
        reasons=False,
        has_text=False,
    ),
    "mistral-medium-3.5": _MISTRAL,
}
