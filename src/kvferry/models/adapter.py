"""Finding a LoRA adapter's files, which are in PEFT's format, and checking them without torch."""

import json
import logging
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
from blake3 import blake3

from kvferry.config.files import read_text, user_path
from kvferry.models.model import Model
from kvferry.models.tensors import FLOAT_BYTES, StoredTensor, map_checkpoint, parse_tensors
from kvferry.protocol.errors import UsageError, blaming_input
from kvferry.protocol.types import LoraAdapter

log = logging.getLogger(__name__)

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"

_TENSOR = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+)\."
    r"(?P<part>lora_[AB]\.weight|lora_embedding_[AB]|base_layer\.(?:weight|bias))"
)
_ENCODER = re.compile("vision|visual|audio|multi_modal")
"""In a module's name, this says that no text passes through it."""
_ROUTED = re.compile(r"\.experts(\.|$)|\.(mlp|block_sparse_moe|feed_forward)\.(gate|router)$")
"""The routed experts of a mixture, and their router."""
_UNSUPPORTED = re.compile(
    r"use_(?!rslora).*|(?!eva_|runtime_).*_config|modules_to_save|lora_bias|layer_replication"
    r"|target_parameters|trainable_token_indices|alora_invocation_tokens"
)
"""Fields of the config. PEFT names each new variant of LoRA `use_x` or `x_config`."""
_PLAIN_VALUES: dict[str, tuple[object, ...]] = {
    "bias": ("none",),
    # The others, such as PiSSA, also change the base model's weights.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}


@dataclass(frozen=True)
class LoraModule:
    """One adapted layer, whose output gains `scale * B(A(input))`."""

    name: str
    a: StoredTensor
    b: StoredTensor
    scale: float
    base_copies: dict[str, StoredTensor]
    """By parameter. PEFT saves the base model's own beside an adapter of its embeddings."""

    @property
    def shape(self) -> list[int]:
        """The layer's outputs and inputs."""
        return [self.b.shape[0], self.a.shape[1]]


@dataclass(frozen=True)
class AdapterFiles:
    """Read once, so that the bytes which were digested are those which are used."""

    config: str
    weights: memoryview
    digest: str
    modules: list[LoraModule]
    trained_on: str | None

    @property
    def rank(self) -> int:
        return max(module.a.shape[0] for module in self.modules)


class _LoraConfig(msgspec.Struct):
    r: Annotated[int, msgspec.Meta(gt=0)] = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, int] = {}
    alpha_pattern: dict[str, float] = {}
    base_model_name_or_path: str | None = None


def parse_lora_modules(given: Sequence[str]) -> dict[str, str]:
    """From each adapter's name to its path."""
    paths: dict[str, str] = {}
    for one in given:
        name, _, path = (part.strip() for part in one.partition("="))
        if not (name and path) or name.startswith("{"):
            raise UsageError(f"--lora-modules takes NAME=PATH, such as sql=./sql, and not {one!r}.")
        if name in paths:
            raise UsageError(f"--lora-modules has two adapters named {name}. Rename one.")
        paths[name] = path
    return paths


def find_adapter(
    name: str, path: str, base: Model, served_name: str, *, max_rank: int | None = None
) -> LoraAdapter:
    """`path` is a folder, or a name on the hub that may end in `@REVISION`."""
    folder, lasting_path = _locate(path)
    files = _read(folder, name)
    for module in files.modules:
        _check_module(module, name)
    if why := _misfit(files.modules, base):
        origin = f" It was trained on {files.trained_on}." if files.trained_on else ""
        raise UsageError(f"The adapter {name} doesn't fit {base.name}: {why}.{origin}")
    if max_rank and files.rank > max_rank:
        raise UsageError(f"The adapter {name} has rank {files.rank}. Raise --max-lora-rank.")
    # Only a warning, as the same weights go by many names: mirrors, folders and quantized copies.
    if files.trained_on and Path(files.trained_on).name.lower() != Path(base.name).name.lower():
        log.warning("The adapter %r was trained on %r, not %r", name, files.trained_on, base.name)
    return LoraAdapter(name, served_name, lasting_path, files.digest)


def read_adapter(adapter: LoraAdapter) -> AdapterFiles:
    """Read on this node what `find_adapter` found, unless it has changed since."""
    files = _read(_locate(adapter.path)[0], adapter.name)
    if files.digest != adapter.digest:
        raise UsageError(
            f"The files of the adapter {adapter.name} have changed since it was loaded. "
            "Restore them, or unload it and load it again."
        )
    return files


def layer_key(module: str) -> str:
    """A module's name without the wrappers, which vary with a model's class and transformers."""
    return ".".join(part for part in module.split(".") if part not in ("model", "language_model"))


def _locate(path: str) -> tuple[Path, str]:
    """Returns its folder, and a path by which any node finds the same files."""
    folder = user_path(path)
    with blaming_input(f"Can't look for an adapter at {path}."):
        if folder.is_dir():
            return folder.resolve(), str(folder.resolve())
    if folder.exists() or path.startswith((".", "/", "~")):
        raise UsageError(f"{path} isn't a folder. Give an adapter's folder or Hugging Face name.")
    import huggingface_hub  # slow to import

    name, _, revision = path.partition("@")
    with blaming_input(
        f"Can't get {CONFIG_FILE} and {WEIGHTS_FILE} of {path} from Hugging Face, and no folder "
        "has that name. Check its spelling, the network, and HF_TOKEN if it is gated."
    ):
        config = huggingface_hub.hf_hub_download(name, CONFIG_FILE, revision=revision or None)
        folder = Path(config).parent
        huggingface_hub.hf_hub_download(name, WEIGHTS_FILE, revision=folder.name)
    return folder, f"{name}@{folder.name}"


def _read(folder: Path, name: str) -> AdapterFiles:
    import numpy as np  # slow to import, and most instances of sim and remote don't need it

    if not (folder / CONFIG_FILE).is_file():
        raise _refusal(name, f"{folder} has no {CONFIG_FILE}. Give a folder that PEFT saved")
    text = read_text(folder / CONFIG_FILE)
    with blaming_input(f"Can't read {folder / CONFIG_FILE}."):
        fields = {key: value for key, value in json.loads(text).items() if value is not None}
    _check_fields(fields, name)
    if not (folder / WEIGHTS_FILE).is_file():
        raise _refusal(name, f"{folder} has no {WEIGHTS_FILE}. Save it with safe_serialization")
    with blaming_input(f"Can't read the adapter in {folder}."):
        config = msgspec.convert(fields, _LoraConfig)
        for pattern in (*config.rank_pattern, *config.alpha_pattern):
            _matches(pattern, "")
        weights = np.fromfile(folder / WEIGHTS_FILE, np.uint8).data  # A mapped file could change.
        tensors = parse_tensors(weights)
    text = json.dumps(fields, sort_keys=True)  # however its file was encoded and laid out
    digest = blake3(text.encode()).update(weights).hexdigest()
    modules = _modules(tensors, config, name)
    return AdapterFiles(text, weights, digest, modules, config.base_model_name_or_path)


def _check_fields(fields: dict[str, Any], name: str) -> None:
    if (kind := fields.get("peft_type")) != "LORA":
        raise _refusal(name, f"its peft_type is {kind}, and only LORA is supported")
    for field, value in fields.items():
        is_variant = value and _UNSUPPORTED.fullmatch(field)
        if is_variant or (field in _PLAIN_VALUES and value not in _PLAIN_VALUES[field]):
            raise _refusal(
                name,
                f"its config has {field}: {json.dumps(value)}, and only plain LoRA is supported. "
                "Merge it into its base model, and serve that",
            )


def _modules(stored: dict[str, StoredTensor], config: _LoraConfig, name: str) -> list[LoraModule]:
    """The weights say which layers the config's targets came to, so those needn't be matched."""
    parts: dict[str, dict[str, StoredTensor]] = {}
    for key, tensor in stored.items():
        if not (match := _TENSOR.fullmatch(key)):
            raise _refusal(name, f"its tensor {key} is no part of plain LoRA")
        if tensor.dtype not in FLOAT_BYTES:
            raise _refusal(name, f"{key} is {tensor.dtype}, and none of {', '.join(FLOAT_BYTES)}")
        if not _ENCODER.search(key):
            parts.setdefault(match["module"], {})[match["part"]] = tensor
    if not parts:
        raise _refusal(name, "it adapts no layer that text passes through")
    modules = []
    for module, tensors in parts.items():
        a, b = (tensors.get(f"lora_{x}.weight") or tensors.get(f"lora_embedding_{x}") for x in "AB")
        rank = int(_for_module(config.rank_pattern, module, config.r))
        if not (a and b and rank > 0 and a.shape[:-1] == b.shape[1:] == (rank,)):
            raise _refusal(name, f"{module} lacks an A and a B of rank {rank}, as its config says")
        alpha = _for_module(config.alpha_pattern, module, config.lora_alpha)
        scale = alpha / (math.sqrt(rank) if config.use_rslora else rank)
        copies = {p.split(".")[1]: t for p, t in tensors.items() if p.startswith("base_layer")}
        modules.append(LoraModule(module, a, b, scale, copies))
    return modules


def _check_module(module: LoraModule, name: str) -> None:
    if _ROUTED.search(module.name):
        raise _refusal(
            name,
            f"it adapts {module.name}, and routed experts and their router aren't supported. "
            "Merge it into its base model, and serve that",
        )
    if not (math.isfinite(module.scale) and module.a.is_finite() and module.b.is_finite()):
        raise _refusal(
            name, f"{module.name} has weights that aren't finite, as after training that diverged"
        )


def _for_module(patterns: dict[str, Any], module: str, default: float) -> float:
    return next((value for key, value in patterns.items() if _matches(key, module)), default)


def _matches(pattern: str, module: str) -> bool:
    return bool(re.fullmatch(rf"(.*\.)?({pattern})", module))


def _misfit(modules: list[LoraModule], base: Model) -> str | None:
    """What the base model's files show. The engine, which has its layers, has the last word."""
    config = base.config | base.config.get("text_config", {})
    layers, width = config.get("num_hidden_layers"), config.get("hidden_size")
    # A quantized checkpoint packs its weights into other shapes.
    stored = {} if config.get("quantization_config") else map_checkpoint(Path(base.folder))
    shapes = {layer_key(key.removesuffix(".weight")): list(t.shape) for key, t in stored.items()}
    for module in modules:
        own = module.shape
        if layers and (index := re.search(r"\.(\d+)\.", module.name)) and int(index[1]) >= layers:
            return f"it adapts {module.name}, and the model has {layers} layers"
        if (shape := shapes.get(layer_key(module.name), own)) not in (own, own[::-1]):
            return f"its {module.name} has the shape {own}, and the model's has {shape}"
        for part, copy in module.base_copies.items():
            if stored and not _is_among(copy, stored.values()):
                return f"it comes with a {part} for {module.name} that isn't the model's own"
    if width and not any(width in module.shape for module in modules):
        return f"none of its layers has the model's hidden size, {width}"
    return None


def _is_among(copy: StoredTensor, checkpoint: Iterable[StoredTensor]) -> bool:
    """Under any name, as a tied weight is stored only once."""
    alike = (one for one in checkpoint if one.shape == copy.shape)
    return any(one.dtype not in FLOAT_BYTES or copy.is_same(one) for one in alike)


def _refusal(name: str, why: str) -> UsageError:
    return UsageError(f"Can't use the adapter {name}: {why}.")
