"""One server for two chat models, two adapters and an embedding model, on tiny torch models."""

import json
import shutil
from concurrent.futures import wait
from pathlib import Path

import numpy as np
import pytest

from kvferry.models.model import find_model
from tests.harness.adapters import save_adapter
from tests.harness.embeddings import reference, save_embedding_model
from tests.harness.server import Server
from tests.models import SMOL, assert_greedy, save_tiny

PROMPT = list(range(3, 40))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, networks = tmp_path_factory.mktemp("models"), {}
    size = {"vocab_size": find_model(SMOL).vocab_size}
    for seed, (name, family) in enumerate({"a": "llama", "a2": "llama", "b": "qwen3"}.items()):
        networks[name] = save_tiny(folder / name, family, seed, **size)
        for file in Path(find_model(SMOL).folder).glob("tokenizer*.json"):
            shutil.copy(file, folder / name)
    networks |= {name: save_adapter(networks["b"], folder / name, ord(name)) for name in "xy"}
    save_embedding_model(folder / "e")
    entries = [{"model": str(folder / name), "served-model-name": name} for name in "abe"]
    entries[1]["lora-modules"] = f"x={folder / 'x'}"
    config = {"device": "cpu", "instances": 1, "kv-blocks": 256, "gateways": 2, "models": entries}
    (folder / "kvferry.json").write_text(json.dumps(config))
    with Server("--config", folder / "kvferry.json", model=None) as server:
        server.folder, server.networks = folder, networks
        server.wait_until_idle(instances=3)
        yield server


def load_adapter(server, name, folder, **body):
    body |= {"lora_name": name, "lora_path": str(server.folder / folder)}
    return server.http.post("/v1/load_lora_adapter", json=body)


def test_each_name_answers_as_its_own_library_does(server):
    for name, folder, model, named in (
        ("y", "y", None, "Name a model"),
        ("y", "y", "a", "--enable-lora"),
        ("y", "y", "e", "is an embedding model"),
        ("a", "y", "b", "is a model's name"),
        ("x", "y", "b", "loaded already"),
        ("y\n", "y", "b", "printable"),
        ("y", "a", "b", "adapter_config.json"),
    ):
        reply = load_adapter(server, name, folder, model=model)
        assert (reply.status_code, named in reply.text) == (400, True), reply.text
    assert load_adapter(server, "y", "y", model="b").status_code == 200
    assert [one["id"] for one in server.http.get("/v1/models").json()["data"]] == list("abexy")

    body = {"prompt": PROMPT, "max_tokens": 20, "ignore_eos": True}
    streams = {name: server.stream(model=name, **body) for name in "abxy"}
    for name, stream in streams.items():
        assert_greedy(stream.finished().tokens, PROMPT, server.networks[name])
        chat = {"model": name, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
        assert server.http.post("/v1/chat/completions", json=chat).json()["model"] == name
    assert len({tuple(stream.tokens) for stream in streams.values()}) == 4
    (embedded,) = server.http.post("/v1/embeddings", json={"input": "a ferry"}).json()["data"]
    expected = reference(server.folder / "e").encode("a ferry")
    assert np.allclose(embedded["embedding"], expected, atol=1e-5)

    for status in 200, 404:
        reply = server.http.post("/v1/unload_lora_adapter", json={"lora_name": "y"})
        assert reply.status_code == status
    assert server.http.post("/v1/completions", json=body | {"model": "y"}).status_code == 404
    events = [(event["kind"], event["instance"]) for event in server.get("events")["events"]]
    assert events[-2:] == [("load", "y"), ("unload", "y")]


def test_a_rollout_that_would_break_clients_is_refused(server):
    for name, folder, named in ("e", "a", "clients would break"), ("b", "a", "Unload x first"):
        reply = server.post(f"models/{name}/rollout", model=str(server.folder / folder))
        assert (reply.status_code, named in reply.text) == (400, True), reply.text


def test_a_rollout_under_load_gives_each_answer_from_one_version(server):
    def answer():
        return tuple(server.tokens(model="a", prompt=PROMPT, max_tokens=50, ignore_eos=True))

    def roll_out(folder):
        return server.post("models/a/rollout", model=str(server.folder / folder))

    shutil.copytree(server.folder / "a2", broken := server.folder / "broken")
    weights = broken / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:100_000])
    answers, before = {old := answer()}, server.instances().keys()
    assert "The old version is whole" in roll_out("broken").text
    assert (answer(), server.instances().keys()) == (old, before)

    rollout = server.in_background(roll_out, "a2")
    while not wait([rollout], timeout=0.1).done:  # The pauses leave a core to the new unit.
        answers.add(answer())
    assert rollout.result().status_code == 200
    answers.add(new := answer())
    assert (answers, new != old) == ({old, new}, True)
    assert_greedy(list(new), PROMPT, server.networks["a2"])
