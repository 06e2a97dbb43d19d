"""Loading a model so that all instances on a CPU share one copy of its weights.

Processes share a mapped file only if it already has the wanted dtype. So the first instance
converts the weights into a cache, and every instance maps that.
"""

import logging
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils.quantization_config import Mxfp4Config

from kvferry.config.files import cache_folder
from kvferry.engines.torch import weight_cache
from kvferry.engines.torch.layers.batch import ATTENTION
from kvferry.engines.torch.linear.layers import LAYOUT, lay_out
from kvferry.engines.torch.support import auto_class, empty_network, is_mxfp4, text_part
from kvferry.models.model import Model
from kvferry.protocol import block_hashes
from kvferry.protocol.errors import UsageError, blaming_input

log = logging.getLogger(__name__)


def map_network(model: Model, config: Any, dtype: torch.dtype) -> Any:
    """Maps the cached weights, so that one which is never used is never read."""
    try:
        path = _converted(model, config, dtype)
    except OSError as error:
        log.warning("Keeping a private copy of the weights, as they can't be cached: %s", error)
        return _load_for_cpu(model, config, dtype)
    return _mapped(path, config, dtype)


def _mapped(path: Path, config: Any, dtype: torch.dtype) -> Any:
    tensors = torch.load(path, mmap=True, weights_only=True)
    network = empty_network(config, dtype)
    for name, empty in _tensors(network).items():
        owner, _, attribute = name.rpartition(".")
        is_parameter = isinstance(empty, torch.nn.Parameter)
        tensor = torch.nn.Parameter(tensors[name], False) if is_parameter else tensors[name]
        setattr(network.get_submodule(owner), attribute, tensor)
    return network


def _converted(model: Model, config: Any, dtype: torch.dtype) -> Path:
    name = block_hashes.fingerprint(
        model.weights_digest(), model.config, str(dtype), transformers.__version__, LAYOUT
    )
    folder = cache_folder("weights")
    path = folder / f"{name}.pt"
    with weight_cache.entry_lock(path):
        if not path.exists():
            log.info("Converting the weights to %s, once, into %s", dtype, folder)
            tensors = _tensors(_load_for_cpu(model, config, dtype))
            sizes = {one.data_ptr(): one.nbytes for one in tensors.values()}  # Some are tied.
            weight_cache.make_room(folder, sum(sizes.values()))
            partial = path.with_suffix(".partial")
            try:
                with partial.open("wb") as file:
                    torch.save({name: tensor.data for name, tensor in tensors.items()}, file)
                    file.flush()
                    os.fsync(file.fileno())
                partial.replace(path)
            except RuntimeError as error:  # how torch reports a full disk
                raise OSError(str(error)) from error
            finally:
                partial.unlink(missing_ok=True)
        weight_cache.take_into_use(path)
    return path


def _load_for_cpu(model: Model, config: Any, dtype: torch.dtype) -> Any:
    lay_out(network := load_network(model, config, dtype))
    return network


def load_network(model: Model, config: Any, dtype: torch.dtype) -> Any:
    """Reads a copy for this process alone, into host memory."""
    transformers.logging.disable_progress_bar()
    options = {}
    if is_mxfp4(model):
        log.info("Expanding the MXFP4 weights of %s to %s", model.name, dtype)
        options["quantization_config"] = Mxfp4Config(dequantize=True)
    with blaming_input(f"Can't load the weights of {model.name}."):
        loaded: Any = auto_class(config).from_pretrained(
            model.folder,
            dtype=dtype,
            attn_implementation=ATTENTION,
            trust_remote_code=False,
            output_loading_info=True,
            **options,
        )
    network, report = loaded
    if missing := sorted(_tensors(text_part(network)).keys() & report["missing_keys"]):
        raise UsageError(f"{model.name} lacks {len(missing)} weights, such as {missing[0]}.")
    return network


def _tensors(network: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Unlike `state_dict`, this includes the buffers that a model computes when it is built."""
    return {
        **dict(network.named_parameters(remove_duplicate=False)),
        **dict(network.named_buffers(remove_duplicate=False)),
    }
