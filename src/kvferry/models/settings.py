from dataclasses import dataclass, field
from typing import Literal

from kvferry.config.bounds import Text

ToolCallParser = Literal[
    "auto", "deepseek_v3", "deepseek_v31", "deepseek_v32", "deepseek_v4", "deepseek_v41", "gemma4",
    "glm45", "glm47", "hermes", "hf", "kimi_k2", "kimi_k3", "llama3_json", "llama4_json",
    "llama4_pythonic", "mistral", "openai", "qwen3_coder", "qwen3_xml",
]  # fmt: skip
ReasoningParser = Literal[
    "auto", "none", "deepseek_r1", "gemma4", "kimi_k3", "mistral", "openai_gptoss", "qwen3"
]


@dataclass(frozen=True)
class ModelSettings:
    model: Text
    """A Hugging Face name or a local folder."""

    revision: Text | None = None
    """A branch, tag or commit of the model. It is resolved once, at start."""

    tokenizer: Text | None = None
    """A name or folder to take the tokenizer from, if not the model's."""

    chat_template: Text | None = None
    """A Jinja chat template, or a file that holds one, in place of the model's."""

    tool_call_parser: ToolCallParser = "auto"
    """The model's tool call format. auto detects it from the chat template, and hf reads the
    model's response_template."""

    reasoning_parser: ReasoningParser = "auto"
    """The model's reasoning format. Reasoning is split from a chat's content, unless this is
    none."""

    matryoshka: bool = False
    """Let requests ask for shorter embeddings with `dimensions`. It is for a model that was trained
    for that, but whose config.json doesn't say so."""

    trust_remote_code: bool = False
    """Run the code that comes with the model: its tokenizer, and on vLLM its network."""


@dataclass(frozen=True)
class NameSettings:
    served_model_name: tuple[Text, ...] = field(default=(), metadata={"nargs": "+"})
    """The model's names in the API. One flag takes several, and a variable holds one. A request
    may ask for any of them, and replies have the first. By default, MODEL as given."""

    def names_or(self, default: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.served_model_name or default))
