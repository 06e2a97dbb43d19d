"""Which models the engine serves correctly, judged by their layers. It refuses the others."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from kvferry.engines.torch.layers.batch import (
    ATTENTION,
    UnsupportedLayerError,
    hook_recurrent_layers,
)
from kvferry.engines.torch.layers.layout import Layers
from kvferry.engines.torch.layers.trace import trace_layers
from kvferry.models.model import Model
from kvferry.protocol.errors import UsageError, blaming_input

_LAYER_TYPES = ("full_attention", "sliding_attention", "linear_attention", "conv")
_GENERATING = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
# The others change with the longest position in the batch, so a hash wouldn't fix a block's bytes.
_STATIC_ROPE = ("default", "linear", "llama3", "proportional", "yarn")
_REFUSED_FIELDS = (
    "add_cross_attention",
    "attention_chunk_size",
    "attn_temperature_tuning",
    "cross_attention_layers",
    "is_encoder_decoder",
    "num_kv_shared_layers",
)


def supported_config(model: Model) -> Any:
    """Refuses what the config shows to be unsupported. `supported_layers` finds the rest."""
    if not model.config:
        raise _refusal(model, "it has no config.json")
    if (family := model.config.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise _refusal(model, f"transformers doesn't know its model_type, {family}")
    for architecture in model.config.get("architectures") or []:
        if not architecture.endswith(_GENERATING):
            raise _refusal(model, f"{architecture} doesn't generate text")
    if model.config.get("quantization_config") and not is_mxfp4(model):
        raise _refusal(model, "its config has quantization_config")
    with blaming_input(f"Can't read the config of {model.name}."):
        config = AutoConfig.from_pretrained(model.folder, trust_remote_code=False)
    if why := next(_objections(config), None):
        raise _refusal(model, why)
    return config


def supported_layers(model: Model, network: Any) -> Layers:
    """Takes a network on the CPU, and leaves it ready for paged batches."""
    hook_recurrent_layers(network)
    with blaming_input(str(_refusal(model, "its layers can't run on a packed batch"))):
        try:
            return trace_layers(network)
        except UnsupportedLayerError as error:
            why = str(error)
    raise _refusal(model, why)


def is_mxfp4(model: Model) -> bool:
    quantization = model.config.get("quantization_config")
    return isinstance(quantization, dict) and quantization.get("quant_method") == "mxfp4"


def auto_class(config: Any) -> Any:
    is_text_model = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return AutoModelForCausalLM if is_text_model else AutoModelForImageTextToText


def empty_network(config: Any, dtype: torch.dtype) -> Any:
    with blaming_input(f"Can't build a {config.model_type} model."), torch.device("meta"):
        network = auto_class(config).from_config(config, dtype=dtype, attn_implementation=ATTENTION)
    return text_part(network)


def text_part(network: Any) -> Any:
    """Drops the encoders of images and sound, which text doesn't pass through."""
    decoder = network.get_decoder()
    if network.config.get_text_config() is not network.config and decoder is not network.base_model:
        for name, child in list(network.base_model.named_children()):
            if decoder not in child.modules() and child is not network.get_output_embeddings():
                setattr(network.base_model, name, None)
    return network.eval()


def _objections(config: Any) -> Iterator[str]:
    text = config.get_text_config()
    mappings = (
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    )
    if not any(type(config) in mapping for mapping in mappings):
        yield f"its model_type, {config.model_type}, doesn't generate text"
    for field in _REFUSED_FIELDS:
        if getattr(config, field, None) or getattr(text, field, None):
            yield f"its config has {field}"
    for layer_type in getattr(text, "layer_types", None) or ():
        if layer_type not in _LAYER_TYPES:
            yield f"it has {layer_type} layers, and only {', '.join(_LAYER_TYPES)} are supported"
    rope = getattr(text, "rope_parameters", None) or {}
    for parameters in rope, *(one for one in rope.values() if isinstance(one, dict)):
        if (kind := parameters.get("rope_type", "default")) not in _STATIC_ROPE:
            yield f"its rope_type is {kind}, and only {', '.join(_STATIC_ROPE)} are supported"
    if not getattr(text, "max_position_embeddings", None):
        yield "its config has no max_position_embeddings"


def _refusal(model: Model, why: str) -> UsageError:
    return UsageError(f"The torch engine can't serve {model.name}: {why}.")
