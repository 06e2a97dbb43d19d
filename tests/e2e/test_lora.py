"""Adapters of a real model on a live server, against PEFT's own output."""

import signal

import pytest

from kvferry.models.adapter import CONFIG_FILE
from tests.harness.adapters import save_adapter
from tests.harness.server import Server
from tests.models import assert_greedy

BODY = {"prompt": list(range(500, 540)), "max_tokens": 12, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def sql(stock, folder):
    return save_adapter(stock, folder / "sql", 1)


@pytest.fixture(scope="module")
def server(sql, folder):
    flags = "--device", "cpu", "--kv-blocks", 64, "--lora-modules", f"sql={folder / 'sql'}"
    with Server(*flags) as server:
        yield server


def call(server, verb, **body):
    server.http.post(f"/v1/{verb}_lora_adapter", json=body).raise_for_status()


def test_changed_files_fail_their_request_and_nothing_else(server, sql, folder):
    sql.save_pretrained(folder / "draft")
    config = folder / "draft" / CONFIG_FILE
    config.write_text(config.read_text().replace('"lora_alpha": 8', '"lora_alpha": 9'))
    call(server, "load", lora_name="draft", lora_path=str(config.parent))
    sql.save_pretrained(folder / "draft")
    instances = server.instances().keys()
    response = server.http.post("/v1/completions", json=BODY | {"model": "draft"})
    assert response.status_code == 503
    assert "draft have changed" in response.json()["error"]["message"]
    assert server.instances().keys() == instances


def test_an_unloaded_adapters_answer_survives_a_migration_and_a_kill(server, stock, sql, folder):
    law = save_adapter(stock, folder / "law", 2, r=6)
    call(server, "load", lora_name="law", lora_path=str(folder / "law"))
    stream = server.stream(model="law", **BODY | {"max_tokens": 60}).until(1)
    others = {server.stream(model=name, **BODY): own for name, own in [("sql", sql), (None, stock)]}
    call(server, "unload", lora_name="law")
    assert server.http.post("/v1/completions", json=BODY | {"model": "law"}).status_code == 404
    moved = server.post(f"requests/{stream.id}/migrate").raise_for_status().json()
    stream.until(len(stream.tokens) + 2)
    server.signal(moved["instance"], signal.SIGKILL)

    attempts = stream.finished().summary["attempts"]
    assert [attempt["reason"] for attempt in attempts[:3]] == ["dispatch", "manual", "crash"]
    assert attempts[1]["computed_tokens"] == 1
    assert len({tuple(one.finished().tokens[:12]) for one in (stream, *others)}) == 3
    for one, own in (others | {stream: law}).items():
        assert len(one.tokens) == one.body["max_tokens"]
        assert_greedy(one.tokens, BODY["prompt"], own)
