"""A model from transformers, followed by its pooling, its Dense layers and its normalization."""

from collections import OrderedDict
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, AutoModelForTextEncoding

from kvferry.engines.embedding.engine import Vectors
from kvferry.engines.torch.devices import bind_thread
from kvferry.models.model import Model
from kvferry.models.pooling import Dense, Pooling, PoolingMode
from kvferry.protocol.errors import UsageError, blaming_input


class EmbeddingNetwork:
    def __init__(
        self, model: Model, pooling: Pooling, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._pooling = pooling
        self._device = device
        self._encoder = _load_encoder(model, dtype).to(device)
        self._dense = nn.Sequential(*(_load_dense(model, one) for one in pooling.dense)).to(device)

    @torch.inference_mode()
    def embed(self, batch: list[list[int]]) -> Vectors:
        bind_thread(device := self._device)
        # Padding goes last, where it shifts no token's position.
        ids = nn.utils.rnn.pad_sequence(list(map(torch.tensor, batch)), batch_first=True)
        lengths = torch.tensor(list(map(len, batch)), device=device)
        mask = torch.arange(ids.shape[1], device=device) < lengths[:, None]
        output = self._encoder(input_ids=ids.to(device), attention_mask=mask.long())
        states = output.last_hidden_state.float()
        pooled = [_pool(mode, states, mask) for mode in self._pooling.modes]
        vectors: Tensor = self._dense(torch.cat(pooled, dim=1))
        if self._pooling.is_normalized:
            vectors = nn.functional.normalize(vectors)
        return vectors.cpu().numpy()


def _pool(mode: PoolingMode, states: Tensor, mask: Tensor) -> Tensor:
    """`states` has a vector for each token of each input, and `mask` is false at the padding."""
    lengths = mask.sum(1)
    states = states.masked_fill(~mask[..., None], -torch.inf if mode == "max" else 0)
    match mode:
        case "cls":
            return states[:, 0]
        case "lasttoken":
            return states[range(len(states)), lengths - 1]
        case "max":
            return states.amax(1)
        case "mean":
            return states.sum(1) / lengths[:, None]
        case "mean_sqrt_len_tokens":
            return states.sum(1) / lengths[:, None].sqrt()
        case "weightedmean":
            positions = (mask.cumsum(1) * mask)[..., None]
            return (states * positions).sum(1) / positions.sum(1)


def encoder_config(model: Model) -> Any:
    if (family := model.config.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise _refusal(model, f"transformers doesn't know its model_type, {family}")
    # Some such models borrow a model_type, under which they would give wrong embeddings.
    if "AutoModel" in model.config.get("auto_map", ()):
        raise _refusal(model, "it comes with its own code, which only --engine vllm runs")
    if model.config.get("quantization_config"):
        raise _refusal(model, "its config has quantization_config")
    with blaming_input(f"Can't read the config of {model.name}."):
        return AutoConfig.from_pretrained(model.folder, trust_remote_code=False, use_cache=False)


def _load_encoder(model: Model, dtype: torch.dtype) -> Any:
    config = encoder_config(model)
    # Of a model such as T5, this class has only the encoder.
    is_encoder = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
    auto: Any = AutoModelForTextEncoding if is_encoder else AutoModel
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # It would list the weights of any unused head.
    with blaming_input(f"Can't load the weights of {model.name}."):
        encoder, report = auto.from_pretrained(
            model.folder, config=config, dtype=dtype, output_loading_info=True
        )
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
        raise UsageError(f"{model.name} lacks {len(missing)} weights, such as {missing[0]}.")
    return encoder.eval()


def _load_dense(model: Model, dense: Dense) -> nn.Module:
    name, file = dense.activation_function, model.module_weights()[dense.path]
    activation = getattr(nn, name.rpartition(".")[2], None)
    if not (name.startswith("torch.nn.") and isinstance(activation, type)):
        raise _refusal(model, f"the activation_function of {dense.path}, {name}, isn't torch's")
    linear = nn.Linear(dense.in_features, dense.out_features, dense.bias)
    with blaming_input(f"Can't load {file}."):
        layer = nn.Sequential(OrderedDict(linear=linear, activation_function=activation()))
        if file.suffix == ".safetensors":
            layer.load_state_dict(safetensors.torch.load_file(file))
        else:
            layer.load_state_dict(torch.load(file, "cpu", weights_only=True))
    return layer.eval()


def _refusal(model: Model, why: str) -> UsageError:
    return UsageError(f"The torch engine can't serve {model.name}: {why}.")
