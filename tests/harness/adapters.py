"""Random LoRA adapters, made by PEFT itself."""

import warnings
from copy import deepcopy

EVERY_LINEAR = {"target_modules": "all-linear"}


def save_adapter(base, folder, seed=0, spread=0.1, **config):
    """`base` is a network or its folder. Returns PEFT's own model with the adapter, in float32."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    if isinstance(base, torch.nn.Module):
        network = deepcopy(base)
    else:
        network = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):  # about tied and transposed layers
        adapted = get_peft_model(network, LoraConfig(**{"r": 4} | EVERY_LINEAR | config))
        for name, parameter in adapted.named_parameters():
            if "lora_" in name:  # As initialized, an adapter changes nothing.
                parameter.data.normal_(std=spread)
        adapted.save_pretrained(folder)
    return adapted.eval()
