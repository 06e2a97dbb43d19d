import json
from pathlib import Path
from types import SimpleNamespace

import gguf
import pytest

from kvferry.models.model import find_model
from tests.models import SMOL, save_tiny


@pytest.fixture(scope="session")
def smol_gguf(stock, tmp_path_factory):
    """SmolLM2 in float32, in llama.cpp's format."""
    return save_gguf(stock, tmp_path_factory.mktemp("gguf") / "smol.gguf")


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    """A tiny model with SmolLM2's tokenizer, whose embedding is its last token's output."""
    folder = tmp_path_factory.mktemp("embedder")
    network = save_tiny(folder, vocab_size=49152, hidden_size=256)
    file = save_gguf(network, folder / "embedder.gguf", gguf.PoolingType.LAST)
    return SimpleNamespace(folder=folder, network=network, gguf=file)


def save_gguf(network, path, pooling=None):
    config, writer = network.config, gguf.GGUFWriter(path, "llama")
    if pooling:
        writer.add_pooling_type(pooling)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    tokenizer = json.loads(Path(find_model(SMOL).folder, "tokenizer.json").read_text())
    vocab, special = tokenizer["model"]["vocab"], {t["id"] for t in tokenizer["added_tokens"]}
    kinds = {True: gguf.TokenType.CONTROL, False: gguf.TokenType.NORMAL}
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocab, key=vocab.get))
    writer.add_token_types([kinds[id in special] for id in range(len(vocab))])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_add_bos_token(False)
    settings = json.loads(Path(find_model(SMOL).folder, "tokenizer_config.json").read_text())
    writer.add_chat_template(settings["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in network.named_parameters():
        array = weight.detach().numpy()
        if "q_proj" in name or "k_proj" in name:
            # transformers rotates a head's two halves, and llama.cpp its neighbouring pairs.
            halves = array.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            array = halves.swapaxes(1, 2).reshape(array.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
