"""Each runs in a new process, since other tests import torch."""

import json
import subprocess
import sys

from transformers import AutoTokenizer

from kvferry.models.model import find_model
from tests.models import SMOL

CHAT = [{"role": "user", "content": "Wann fährt die Fähre? ⛴️"}]
PRELUDE = """
import json, sys
import kvferry.gateway.api.app, kvferry.gateway.http.server
from kvferry.gateway.chat.formats import ChatFormats
from kvferry.models.model import find_model
from kvferry.models.settings import ModelSettings
from kvferry.models.tokenizer import Tokenizer

def load(**settings):
    return Tokenizer(find_model(sys.argv[1]), ModelSettings(sys.argv[1], **settings))
"""
OWN_TOKENIZER = """
import torch
from transformers import PreTrainedModel, TokenizersBackend

class Backwards(TokenizersBackend):
    def encode(self, *args, **options):
        assert issubclass(PreTrainedModel, torch.nn.Module)
        return torch.tensor(super().encode(*args, **options)).flip(0).tolist()
"""


def run(folder, code):
    command = [sys.executable, "-c", PRELUDE + code, str(folder)]
    done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=120)
    assert done.returncode == 0, done.stderr
    assert "PyTorch" not in done.stderr
    return json.loads(done.stdout)


def test_a_chat_is_tokenized_without_importing_torch_and_models_still_load_afterwards(tmp_path):
    stock = AutoTokenizer.from_pretrained(find_model(SMOL).folder)
    stock.response_template = {
        "start_anchor": "<|im_start|>assistant\n",
        "fields": {"content": {"close": "<|im_end|>", "content": "text"}},
    }
    stock.save_pretrained(tmp_path)
    code = f"""
load()
tokenizer = load(trust_remote_code=True)
ChatFormats(tokenizer, tokenizer.settings)
tokens = tokenizer.encode(text := tokenizer.render_chat({CHAT}), special_tokens=False)
tokenizer.token_bytes(tokens[-2])
tokenizer.response_parser(text + "<|im_start|>assistant\\n", []).feed("At noon.")
assert not sys.modules.keys() & {{"torch", "transformers"}}

import torch, transformers
assert issubclass(transformers.PreTrainedModel, torch.nn.Module)
assert tokenizer.render_chat({CHAT}) == text
print(tokens)
"""
    assert run(tmp_path, code) == stock.apply_chat_template(CHAT, return_dict=False)


def test_a_trusted_tokenizers_own_code_may_use_torch(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    stock = AutoTokenizer.from_pretrained(find_model(SMOL).folder)
    stock.init_kwargs["auto_map"] = {"AutoTokenizer": [None, "own.Backwards"]}
    stock.save_pretrained(tmp_path)
    (tmp_path / "own.py").write_text(OWN_TOKENIZER)
    code = "print(load(trust_remote_code=True).encode('the ferry', special_tokens=False))"
    assert run(tmp_path, code) == stock.encode("the ferry")[::-1]
