"""Whether a model gives embeddings, and how, as the files of sentence-transformers describe it."""

from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct

from kvferry.config.bounds import PositiveInt
from kvferry.models.model import Model, ModuleEntry, read_config
from kvferry.protocol.errors import UsageError

T = TypeVar("T")
Runner = Literal["auto", "generate", "pooling"]
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

_MODE_FLAGS: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
"""How older files choose modes, in the order in which their results are joined."""
_NOT_BARE = ("LMHeadModel", "ChatModel", "OmniModel", "RewardModel")
_ONLY_VALUES = {
    "model_type": "SentenceTransformer",
    "transformer_task": "feature-extraction",
    "module_input_name": "sentence_embedding",
}
_REFUSED_KEYS = (
    *("truncate_dim", "use_residual", "processing_kwargs", "tokenizer_name_or_path"),
    *("model_args", "config_args", "tokenizer_args"),
    *("model_kwargs", "config_kwargs", "processor_kwargs"),
)
"""Each would change the embeddings in a way that kvferry doesn't follow."""


class Dense(Struct, frozen=True):
    """A linear layer after the pooling, with its weights in a subfolder."""

    path: str
    in_features: PositiveInt
    out_features: PositiveInt
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"


class Pooling(Struct, frozen=True):
    modes: tuple[PoolingMode, ...]
    """If there are several, their results are joined end to end."""
    hidden_size: PositiveInt
    max_length: PositiveInt
    """The most tokens that the model is meant for, which may be fewer than it has positions."""
    dense: tuple[Dense, ...] = ()
    is_normalized: bool = False
    prompt: str = ""
    """The default prompt, which goes before each text."""
    do_lower_case: bool = False

    @property
    def size(self) -> int:
        return self.dense[-1].out_features if self.dense else len(self.modes) * self.hidden_size


def find_pooling(model: Model, runner: Runner) -> Pooling | None:
    """None for a model that generates text."""
    if runner == "generate" or (runner == "auto" and _generates(model)):
        return None
    if modules := model.modules():
        return _described(model, modules)
    if not model.hidden_size:
        raise _refusal(model, "its config.json gives no hidden_size")
    is_causal = _is_causal_lm(model) and model.config.get("is_causal", True)
    return Pooling(("lasttoken" if is_causal else "mean",), model.hidden_size, _max_length(model))


def _generates(model: Model) -> bool:
    if modules := model.modules():
        # A reranker such as Qwen3's has modules too, but pools nothing, and answers with a token.
        return _is_causal_lm(model) and not any("Pooling" in one.type for one in modules)
    architecture = _architecture(model)
    is_bare = architecture.endswith("Model") and not architecture.endswith(_NOT_BARE)
    # A generating class may have any name, as ChatGLMModel shows.
    return not is_bare or "auto_map" in model.config or bool(model.generation_config)


def _architecture(model: Model) -> str:
    return str(next(iter(model.config.get("architectures") or ()), ""))


def _is_causal_lm(model: Model) -> bool:
    return _architecture(model).endswith("ForCausalLM")


def _described(model: Model, modules: list[ModuleEntry]) -> Pooling:
    whole = _settings(model, "config_sentence_transformers.json")
    transformer, pooler, *rest = _checked_modules(model, modules)
    if transformer.path:
        raise _refusal(model, f"its Transformer is in {transformer.path}, and not at the top")
    encoder = _settings(model, "sentence_bert_config.json")
    if "message" in encoder.get("modality_config", ()):
        raise _refusal(model, "sentence_bert_config.json has texts go through a chat template")
    pooling = _settings(model, f"{pooler.path}/config.json")
    if (prompt := _default_prompt(model, whole)) and not pooling.get("include_prompt", True):
        raise _refusal(model, "it has a default prompt, and include_prompt is false")
    flagged = [mode for flag, mode in _MODE_FLAGS.items() if pooling.get(flag)]
    modes = pooling.get("pooling_mode") or flagged or "mean"
    fields = {
        "modes": [modes] if isinstance(modes, str) else modes,
        "hidden_size": pooling.get("embedding_dimension", pooling.get("word_embedding_dimension")),
        "max_length": encoder.get("max_seq_length") or _max_length(model),
        "dense": [_dense(model, one.path) for one in rest if _class_name(one) == "Dense"],
        "is_normalized": bool(rest) and _class_name(rest[-1]) == "Normalize",
        "prompt": prompt,
        "do_lower_case": encoder.get("do_lower_case", False),
    }
    return _convert(model, fields, Pooling, f"{pooler.path} or sentence_bert_config.json")


def _checked_modules(model: Model, modules: list[ModuleEntry]) -> list[ModuleEntry]:
    modules = [one for one in modules if _class_name(one) != "Dropout"]  # It acts only in training.
    names = list(map(_class_name, modules))
    expected = ["Transformer", "Pooling", *["Dense"] * names.count("Dense")]
    if names not in (expected, [*expected, "Normalize"]):
        raise _refusal(
            model,
            f"its modules are {', '.join(names)}. Those supported are Transformer, Pooling, "
            "any Dense, and Normalize, in that order",
        )
    return modules


def _class_name(module: ModuleEntry) -> str:
    """A class that comes with the model keeps its whole name, since it may do anything."""
    is_stock = module.type.startswith("sentence_transformers.")
    return module.type.rpartition(".")[2] if is_stock else module.type


def _dense(model: Model, path: str) -> Dense:
    name = f"{path}/config.json"
    return _convert(model, _settings(model, name) | {"path": path}, Dense, name)


def _default_prompt(model: Model, settings: dict[str, Any]) -> Any:
    name, prompts = settings.get("default_prompt_name"), settings.get("prompts")
    if name is None:
        return ""
    if not (isinstance(name, str) and isinstance(prompts, dict) and name in prompts):
        raise _refusal(model, f"its default_prompt_name, {name!r}, isn't among its prompts")
    return prompts[name] or ""


def _max_length(model: Model) -> int:
    own = read_config(Path(model.folder, "tokenizer_config.json")).get("model_max_length")
    limit = model.positions or model.max_length
    return min(own, limit) if isinstance(own, int) and own > 0 else limit


def _settings(model: Model, name: str) -> dict[str, Any]:
    settings = read_config(Path(model.folder, name))
    unusual = [key for key, only in _ONLY_VALUES.items() if settings.get(key, only) != only]
    for key in (*unusual, *filter(settings.get, _REFUSED_KEYS)):
        raise _refusal(model, f"{name} sets {key} to {settings[key]!r}, which isn't supported")
    return settings


def _convert(model: Model, fields: dict[str, Any], shape: type[T], where: str) -> T:
    try:
        return msgspec.convert(fields, shape)
    except msgspec.ValidationError as error:
        raise _refusal(model, f"{where} is missing or wrong ({error})") from None


def _refusal(model: Model, why: str) -> UsageError:
    return UsageError(
        f"Can't serve {model.name} as an embedding model: {why}. "
        "If it is meant to generate text, give --runner generate."
    )
