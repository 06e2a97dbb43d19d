import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from blake3 import blake3

from kvferry.models.model import find_model
from kvferry.protocol.errors import UsageError
from tests.models import save_tiny

HELD, NEWER = "a" * 40, "b" * 40
FIND = "from kvferry.models.model import find_model; m = find_model('org/model'); print(m.folder)"
INDEX = "model.safetensors.index.json"


@contextmanager
def mirror(names, announced, contents=None):
    """It has those files at the commit HELD alone, whichever it announces."""
    files = {name: {} for name in names} | (contents or {})
    tree = [
        {"type": "file", "oid": name, "size": len(json.dumps(content)), "path": name}
        for name, content in files.items()
    ]
    pages = {
        "/api/models/org/model/revision/main": {"id": "org/model", "sha": announced},
        f"/api/models/org/model/tree/{HELD}": tree,
    } | {f"/org/model/resolve/{at}/{name}": files[name] for name in files for at in ("main", HELD)}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = self.path.partition("?")[0]
            body = json.dumps(pages.get(path)).encode()
            self.send_response(200 if path in pages else 404)
            if path not in pages:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("X-Repo-Commit", HELD)
            self.send_header("ETag", sha1(Path(path).name.encode()).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def found(url, cache, offline=False, weights=False):
    hub = {"HF_ENDPOINT": url, "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": str(int(offline))}
    hub |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    code = FIND + "; m.fetch_weights(); m.weights_digest()" * weights
    output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | hub, text=True)
    folder = Path(output.strip())
    return folder.name, {str(f.relative_to(folder)) for f in folder.rglob("*") if f.is_file()}


def test_a_mirror_that_announces_a_newer_commit_gives_the_one_that_it_has(tmp_path):
    names = {"config.json", "tokenizer.json"}
    with mirror(names, announced=NEWER) as url:
        assert found(url, tmp_path) == (HELD, names)
    assert found(url, tmp_path, offline=True) == (HELD, names)


def test_a_repository_needs_no_config(tmp_path):
    with mirror({"tokenizer.json"}, announced=HELD) as url:
        assert found(url, tmp_path) == (HELD, {"tokenizer.json"})
    assert found(url, tmp_path, offline=True) == (HELD, {"tokenizer.json"})


def test_an_embedding_models_modules_are_fetched_but_not_its_exports(tmp_path):
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense", "3_Norm": "Normalize"}
    modules = [{"path": path, "type": f"models.{kind}"} for path, kind in kinds.items()]
    wanted = {"config.json", "modules.json", "model.safetensors", "1_Pooling/config.json"}
    wanted |= {"2_Dense/config.json", "2_Dense/model.safetensors"}
    others = {"onnx/model.onnx", "onnx/config.json", "openvino/openvino_model.bin"}
    others |= {"pytorch_model.bin", "2_Dense/pytorch_model.bin"}
    with mirror(wanted | others, HELD, {"modules.json": modules}) as url:
        assert found(url, tmp_path, weights=True) == (HELD, wanted)
    assert found(url, tmp_path, offline=True, weights=True) == (HELD, wanted)


def index_of(*files):
    return {"metadata": {}, "weight_map": {f"t{n}": file for n, file in enumerate(files)}}


def checkpoint(folder, files, index=None, index_name=INDEX):
    for name in files:
        (folder / name).write_text(name)
    if index is not None:
        (folder / index_name).write_text(json.dumps(index))
    return find_model(str(folder))


def test_the_index_says_which_weights_to_fetch_and_named_templates_come_too(tmp_path):
    weights = {"layers-0.safetensors", "experts/0.safetensors"}
    wanted = weights | {"config.json", INDEX, "additional_chat_templates/tool_use.jinja"}
    others = {"consolidated.safetensors", "pytorch_model.bin", "original/params.json"}
    with mirror(wanted | others, NEWER, {INDEX: index_of(*weights)}) as url:
        assert found(url, tmp_path) == (HELD, wanted - weights)
        assert found(url, tmp_path, weights=True) == (HELD, wanted)
    assert found(url, tmp_path, offline=True, weights=True) == (HELD, wanted)


def test_older_weights_are_fetched_only_for_lack_of_safetensors(tmp_path):
    names = {"config.json", "pytorch_model.bin"}
    with mirror(names | {"training_args.bin"}, HELD) as url:
        assert found(url, tmp_path, weights=True) == (HELD, names)


@pytest.mark.parametrize(
    ("files", "index"),
    [
        (["model.safetensors"], None),
        (["model.safetensors"], index_of("gone.safetensors")),
        (["model-1.safetensors", "model-2.safetensors"], None),
        (["model-1.safetensors"], index_of("model-1.safetensors", "model-1.safetensors")),
        (["a.safetensors", "b.safetensors"], index_of("b.safetensors", "a.safetensors")),
    ],
)
def test_the_digest_is_of_each_file_once_in_the_order_of_their_names(tmp_path, files, index):
    model = checkpoint(tmp_path, files, index)
    model.fetch_weights()
    assert model.weights_digest() == blake3("".join(files).encode()).hexdigest()


def test_older_weights_have_an_index_too(tmp_path):
    model = checkpoint(tmp_path, ["a.bin"], index_of("a.bin"), "pytorch_model.bin.index.json")
    assert model.weights_digest() == blake3(b"a.bin").hexdigest()


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (None, "has no weights"),
        (index_of("a.safetensors", "b.safetensors"), "lacks b.safetensors, which its model.safe"),
        (index_of("../a.safetensors"), "names ../a.safetensors, which is outside"),
        (index_of("/a.safetensors"), "outside the model's folder"),
        (index_of(), "needs a weight_map"),
        (index_of(["a.safetensors"]), "needs a weight_map"),
        ({"weight_map": ["a.safetensors"]}, "needs a weight_map"),
        ([], "must hold a JSON object"),
    ],
)
def test_a_broken_checkpoint_is_refused_with_its_cause(tmp_path, index, message):
    with pytest.raises(UsageError, match=message):
        checkpoint(tmp_path, ["a.safetensors"], index).fetch_weights()


def test_the_torch_engine_loads_weights_that_only_the_index_names(tmp_path, monkeypatch):
    import torch

    from kvferry.engines.torch.weights import map_network

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    saved, folder = save_tiny(tmp_path / "whole"), tmp_path / "shards"
    saved.save_pretrained(folder, max_shard_size="30KB")
    for shard in list(folder.glob("model-*")):
        shard.rename(folder / shard.name.replace("model-", "layers-"))
    (folder / INDEX).write_text((folder / INDEX).read_text().replace('"model-', '"layers-'))
    model = find_model(str(folder))
    model.fetch_weights()
    loaded = map_network(model, saved.config, torch.float32).state_dict()
    for name, tensor in saved.state_dict().items():
        assert torch.equal(loaded[name], tensor)
