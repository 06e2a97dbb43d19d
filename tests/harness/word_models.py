"""Folders with only a tiny tokenizer, which is all that the sim engine needs."""

import json

from tokenizers import Tokenizer, models, pre_tokenizers


def save_model(folder, words):
    """The sim engine's tokens depend on the number of words."""
    folder.mkdir(exist_ok=True)
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(words)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "w0"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return str(folder)
