"""Real models, tiny random ones, and what transformers itself makes of them."""

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEEDED = {"temperature": 0.9, "top_p": 0.95, "seed": 7}

_SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 200}
_GROUPED = {**_SMALL, "num_key_value_heads": 2, "intermediate_size": 48}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
}
_GRANITE = {"attention_multiplier": 0.3, "embedding_multiplier": 2.0, "logits_scaling": 0.5}
_ONE_WINDOW = {"sliding_window": 7, "layer_types": ["full_attention", "sliding_attention"]}
_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"


def _layers(*types):
    return {**_GROUPED, "head_dim": 8, "num_hidden_layers": len(types), "layer_types": list(types)}


_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_DELTA_NET = {
    **_layers(_LINEAR, _FULL, _LINEAR, _FULL),
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 10,
}
_DELTA_NET_MOE = {**_DELTA_NET, **_EXPERTS, "shared_expert_intermediate_size": 16}
_GEMMA = {
    **_layers(_SLIDING, _SLIDING, _FULL, _SLIDING, _FULL),
    "sliding_window": 11,
    "query_pre_attn_scalar": 4,
    "tie_word_embeddings": False,  # Tied, a random model only repeats its last token.
}
_LFM2 = {**_layers("conv", _FULL, "conv"), "tie_word_embeddings": False}
_EYES = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_QWEN_EYES = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}

HYBRID = {
    "gemma3": ("gemma3_text", _GEMMA),
    "gpt-oss": (
        "gpt_oss",
        {
            **_layers(_SLIDING, _FULL, _SLIDING, _FULL),
            "sliding_window": 8,
            "intermediate_size": 32,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "rope_parameters": _YARN,
        },
    ),
    "lfm2": ("lfm2", _LFM2),
    "qwen3.5": ("qwen3_5_text", _DELTA_NET),
    "qwen3.5 moe": ("qwen3_5_moe_text", _DELTA_NET_MOE),
}
_WITH_IMAGES = {
    "gemma3 with images": ("gemma3", {"text_config": _GEMMA, "vision_config": _EYES}),
    "lfm2 with images": ("lfm2_vl", {"text_config": _LFM2, "vision_config": _EYES}),
    "mistral with images": (
        "mistral3",
        {"text_config": {**_GROUPED, "head_dim": 8}, "vision_config": _EYES},
    ),
    "qwen3.5 with images": ("qwen3_5", {"text_config": _DELTA_NET, "vision_config": _QWEN_EYES}),
    "qwen3.5 moe with images": (
        "qwen3_5_moe",
        {"text_config": _DELTA_NET_MOE, "vision_config": _QWEN_EYES},
    ),
}

TINY = {
    **HYBRID,
    **_WITH_IMAGES,
    "gemma2": ("gemma2", {**_GEMMA, "attn_logit_softcapping": 2.0}),
    "gpt2": ("gpt2", {**_SMALL, "scale_attn_by_inverse_layer_idx": True}),
    "granitemoe": ("granitemoe", {**_GROUPED, **_GRANITE, "num_local_experts": 5}),
    "llama": ("llama", _GROUPED),
    "llama3 rope": ("llama", {**_GROUPED, "rope_parameters": _LLAMA3_ROPE}),
    "linear rope": (
        "llama",
        {**_GROUPED, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    ),
    "ministral": ("ministral", {**_GROUPED, **_ONE_WINDOW, "head_dim": 8}),
    "mistral": ("mistral", {**_GROUPED, "sliding_window": 9}),
    "mixtral": ("mixtral", {**_GROUPED, "num_local_experts": 4}),
    "qwen2": ("qwen2", {**_GROUPED, **_ONE_WINDOW, "use_sliding_window": True}),
    "qwen2_moe": ("qwen2_moe", {**_GROUPED, **_EXPERTS, "shared_expert_intermediate_size": 16}),
    "qwen3": ("qwen3", {**_GROUPED, "head_dim": 16, "rope_parameters": _YARN}),
    "qwen3_moe": ("qwen3_moe", {**_GROUPED, **_EXPERTS}),
    "qwen3_next": ("qwen3_next", _DELTA_NET_MOE),
}


def save_tiny(folder, name="llama", seed=0, **overrides):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    family, fields = TINY.get(name, (name, _GROUPED))
    torch.manual_seed(seed)
    # Large weights make attention sharp, so that a mistake in it shows in the logits.
    common = {
        "initializer_range": 0.3,
        "max_position_embeddings": 256,
        "eos_token_id": 2,
        "bos_token_id": 1,
    }
    if text := fields.get("text_config"):
        auto, fields = (
            AutoModelForImageTextToText,
            fields | {"text_config": common | text | overrides},
        )
    else:
        auto, fields = AutoModelForCausalLM, common | fields | overrides
    # Only transformers' eager attention has all of soft-capping and sinks.
    network = auto.from_config(AutoConfig.for_model(family, **fields), attn_implementation="eager")
    for parameter_name, parameter in network.named_parameters():
        if parameter_name.endswith("A_log"):  # As initialized, the state fades within a token.
            parameter.data.uniform_(-6, -2)
    network.save_pretrained(folder)
    return network.eval()


def generate(network, prompt, tokens, **options):
    import torch

    output = network.generate(
        torch.tensor([prompt]), do_sample=False, max_new_tokens=tokens, pad_token_id=0, **options
    )
    return output[0, len(prompt) :].tolist()


def assert_equal_but_for_a_near_tie(actual, expected, prompt, network, **sampling):
    """Floating point varies with batch shape, so a first difference passes if it was a near-tie."""
    import torch

    from kvferry.engines.step_engine import SamplerInput
    from kvferry.engines.torch.sampling import scores
    from kvferry.protocol.types import SamplingParams

    if actual == expected:
        return
    index = next(
        (i for i, (a, e) in enumerate(zip(actual, expected, strict=False)) if a != e), None
    )
    assert index is not None, f"{len(actual)} tokens, not {len(expected)}"
    context = prompt + expected[:index]
    with torch.no_grad():
        logits = network(torch.tensor([context])).logits[0, -1]
    sampler_input = SamplerInput(
        context, len(prompt), SamplingParams(1, **{"temperature": 0} | sampling)
    )
    (score,) = scores(logits[None], [sampler_input])
    margin = float(score.max() - min(score[actual[index]], score[expected[index]]))
    assert margin < 1e-3, f"token {index} differs by a margin of {margin}: {actual} != {expected}"


def assert_greedy(tokens, prompt, network):
    """Each is the likeliest after those before it, but for a near-tie. It takes one pass."""
    import torch

    with torch.no_grad():
        logits = network(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
    margins = logits.max(1).values - logits[range(len(tokens)), tokens]
    assert margins.max() < 1e-3, f"token {margins.argmax()} falls {margins.max()} short"
