from dataclasses import dataclass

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

    trust_remote_code: bool = False
    """Run the code that comes with the model: its tokenizer, and on vLLM its network."""
