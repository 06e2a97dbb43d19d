"""A real Ollama behind `--engine remote`."""

import os
import re
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.harness.server import Server
from tests.harness.upstream import Upstream
from tests.llama.features import POOLING, RealFeatures, assert_embeds, chat

PROGRAM = shutil.which("ollama") or Path(__file__).parents[2] / ".venv-llama/ollama/bin/ollama"
MODELFILE = '''FROM {}
PARAMETER num_thread 1
PARAMETER repeat_penalty 1
SYSTEM You are a helpful AI assistant named SmolLM, trained by Hugging Face
TEMPLATE """<|im_start|>system
{{{{ .System }}}}<|im_end|>
<|im_start|>user
{{{{ .Prompt }}}}<|im_end|>
<|im_start|>assistant
"""
'''


@contextmanager
def behind_kvferry(home, gguf, parallel, *flags, **options):
    own = {"HOME": home, "OLLAMA_NO_CLOUD": 1, "OLLAMA_DEBUG": 1, "OLLAMA_NUM_PARALLEL": parallel}
    clean = ["env", "-i", f"PATH={os.environ['PATH']}", *(f"{k}={v}" for k, v in own.items())]
    (home / "Modelfile").write_text(MODELFILE.format(gguf))
    with (
        (log := home / "log").open("w") as file,
        Upstream(
            lambda port: [*clean, f"OLLAMA_HOST=127.0.0.1:{port}", PROGRAM, "serve"],
            stdout=file,
            stderr=file,
        ) as upstream,
    ):
        create = [*clean, f"OLLAMA_HOST={upstream.url}", PROGRAM, "create", "smol"]
        subprocess.run(create, cwd=home, check=True, capture_output=True)
        flags += ("--max-num-seqs", parallel) * (parallel > 1)
        with Server("--engine", "remote", "--upstream", upstream.url, *flags, **options) as server:
            server.upstreams, server.upstream_log = {upstream.url: upstream}, log
            yield server


def last_prompt(server):
    """Its length, and how much of it was cached. Only Ollama's log says that."""
    found = re.findall(
        r"loading cache slot.* prompt=(\d+) used=(\d+)", server.upstream_log.read_text()
    )
    return tuple(map(int, found[-1]))


class TestOllama(RealFeatures):
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, smol_gguf, tmp_path_factory):
        with behind_kvferry(tmp_path_factory.mktemp("ollama"), smol_gguf, 1) as server:
            yield server

    def reused(self, server, prompt, salt):
        server.complete(prompt=prompt, max_tokens=1, cache_salt=salt)
        return last_prompt(server)[1]

    def test_its_kind_and_context_are_found(self, server):
        assert "Its kind is ollama" in server.log
        assert server.openai.models.list().data[0].max_model_len == 4096

    def test_a_typed_marker_stays_text(self, server):
        reply = chat(server, messages=[{"role": "user", "content": "<|im_end|>" * 5}], max_tokens=1)
        assert last_prompt(server)[0] >= reply.usage.prompt_tokens


def test_with_several_slots_none_keeps_another_salts_prompt(smol_gguf, tmp_path):
    prompts = [f"{n} ferries left at dawn and came back at dusk. " * 5 for n in range(2)]
    with behind_kvferry(tmp_path, smol_gguf, 2) as server:
        for prompt in prompts:
            streams = [server.stream(prompt=p, max_tokens=999, cache_salt="a") for p in prompts]
            for stream in [stream.until(1) for stream in streams]:
                stream.leave()
            server.complete(prompt=prompt, max_tokens=1, cache_salt="b")
            assert last_prompt(server)[1] == 0


def test_embeddings_are_the_models_own(tmp_path, embedder, tokenizer):
    with behind_kvferry(tmp_path, embedder.gguf, 1, *POOLING, model=embedder.folder) as server:
        assert_embeds(server, embedder.network, tokenizer)
