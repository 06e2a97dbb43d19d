"""Which models the engine serves correctly. All others are refused by name."""

from typing import Any

from transformers import AutoConfig

from kvferry.models.model import Model
from kvferry.protocol.errors import UsageError, blaming_input

FAMILIES = (
    "gpt2",
    "granitemoe",
    "llama",
    "ministral",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
)

# The others change with the longest position in the batch, so a hash wouldn't fix a block's bytes.
_STATIC_ROPE = ("default", "linear", "llama3", "yarn")


def supported_config(model: Model) -> Any:
    def refuse(why: str) -> UsageError:
        return UsageError(f"The torch engine can't serve {model.name}: {why}.")

    if not model.config:
        raise refuse("it has no config.json")
    if (family := model.config.get("model_type")) not in FAMILIES:
        raise refuse(f"its model_type is {family}, and only {', '.join(FAMILIES)} are supported")
    for architecture in model.config.get("architectures", []):
        if not architecture.endswith(("ForCausalLM", "LMHeadModel")):
            raise refuse(f"{architecture} doesn't generate text")
    for feature in ("quantization_config", "add_cross_attention", "attn_logit_softcapping"):
        if model.config.get(feature):
            raise refuse(f"its config has {feature}")
    with blaming_input(f"Can't read the config of {model.name}."):
        config = AutoConfig.from_pretrained(model.folder, trust_remote_code=False)
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type", "default")
    if rope not in _STATIC_ROPE:
        raise refuse(f"its rope_type is {rope}, and only {', '.join(_STATIC_ROPE)} are supported")
    return config
