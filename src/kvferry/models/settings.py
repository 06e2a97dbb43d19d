from dataclasses import dataclass
from typing import Literal

from kvferry.protocol.bounds import Text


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

    tool_call_parser: Literal["auto", "hermes", "llama3_json", "mistral"] = "auto"
    """How the model writes tool calls. auto goes by its chat template."""

    reasoning_parser: Literal["deepseek_r1", "qwen3", "mistral"] | None = None
    """How the model marks its reasoning, which is then split from a chat's content."""

    trust_remote_code: bool = False
    """Run the code that comes with the model: its tokenizer, and on vLLM its network."""
