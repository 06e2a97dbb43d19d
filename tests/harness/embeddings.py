"""Tiny random embedding models, in the layout of sentence-transformers, and its own results."""

import json
import shutil
from pathlib import Path

from kvferry.models.model import find_model
from tests.models import SMOL

MINILM = "sentence-transformers/all-MiniLM-L6-v2"

_SIZES = {"num_hidden_layers": 2, "num_attention_heads": 4}
_COMMON = _SIZES | {"intermediate_size": 48, "max_position_embeddings": 66}
_FAMILIES = {
    "qwen3": _COMMON | {"num_key_value_heads": 2, "head_dim": 8},
    "t5": _SIZES | {"d_kv": 8, "d_ff": 48},
}


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def save_embedding_model(
    folder,
    family="bert",
    modes=("mean_tokens",),
    dense=(),
    normalize=True,
    hidden_size=32,
    **encoder,
):
    """`modes` end the names of the `pooling_mode_` flags. `dense` has each layer's config."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModel

    torch.manual_seed(0)
    source = find_model(SMOL if family == "qwen3" else MINILM)
    fields = _FAMILIES.get(family, _COMMON) | {"vocab_size": source.vocab_size}
    config = AutoConfig.for_model(family, hidden_size=hidden_size, initializer_range=0.3, **fields)
    AutoModel.from_config(config).save_pretrained(folder)
    for file in Path(source.folder).glob("tokenizer*.json"):
        shutil.copyfile(file, folder / file.name)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 64} | encoder)
    flags = {f"pooling_mode_{mode}": True for mode in modes}
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": hidden_size} | flags)
    for index, layer in enumerate(dense, 2):
        write_json(folder / f"{index}_Dense/config.json", layer)
        linear = torch.nn.Linear(layer["in_features"], layer["out_features"], layer["bias"])
        save_file(linear.state_dict(prefix="linear."), folder / f"{index}_Dense/model.safetensors")
    save_modules(folder, "Pooling", *["Dense"] * len(dense), *["Normalize"] * normalize)
    return folder


def save_modules(folder, *after_transformer):
    modules = [
        {"name": str(index), "path": f"{index}_{name}" if index else "", "type": _type(name)}
        for index, name in enumerate(["Transformer", *after_transformer])
    ]
    write_json(folder / "modules.json", modules)


def _type(name):
    return name if "." in name else f"sentence_transformers.models.{name}"


def reference(model):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(model), device="cpu")
