"""Faults that have to strike at a certain moment, on a server that makes the moment long."""

import json
import os
import signal
import socket
import string
from contextlib import ExitStack
from pathlib import Path

import httpx
import psutil
import pytest
from tokenizers import Tokenizer, decoders, models

from tests.harness.load import ENDLESS
from tests.harness.server import Server, is_gone, wait_for

LETTERS = string.ascii_lowercase
# Each ends one character of two bytes, and begins the next. These bytes are spelt as in Latin-1.
STRADDLERS = [f"{end}\xc3" for end in "\xa4\xa9\xb6\xbc"]
TOKENS = [*LETTERS, *STRADDLERS]


def spelt(tokens):
    return "".join(TOKENS[token] for token in tokens).encode("latin-1").decode(errors="replace")


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    """A copy of 400 tokens takes over a second, and a large batch makes tokens slowly."""
    folder = tmp_path_factory.mktemp("model")
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(TOKENS)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (profile := folder / "profile.yaml").write_text(
        "{base_ms: 10, sequence_ms: 2, kv_bytes_per_token: 3000000, link_gb_per_s: 1}"
    )
    with Server("--engine", "sim", "--profile", profile, model=folder) as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.post("scale", instances=2)
    shared_server.wait_until_idle()
    return shared_server


def test_a_kill_inside_a_stop_string_or_a_character_changes_no_text(server):
    """One kill strikes both streams, since each costs a restart."""
    plain = server.tokens(prompt="a", max_tokens=220)
    start, end = (next(n for n in range(m, 220) if plain[n] < len(LETTERS)) for m in (5, 200))
    stop = spelt(plain[start : end + 1])
    stopping = server.stream(prompt="a", max_tokens=999, stop=stop)
    # A stop token is barred until min_tokens, which leaves only those that end mid-character.
    barred = {"stop_token_ids": list(range(len(LETTERS))), "min_tokens": 200}
    straddling = server.stream(prompt="a", max_tokens=200, **barred)
    streams = stopping.until(start + 2), straddling.until(2)
    pids = [instance["pid"] for instance in server.instances().values()]
    for pid in pids:
        os.kill(pid, signal.SIGKILL)

    resumed = [stream.finished().summary["attempts"][-1] for stream in streams]
    assert [attempt["reason"] for attempt in resumed] == ["crash", "crash"]
    assert start < resumed[0]["first_index"] <= end
    assert (stopping.text, stopping.finish) == (spelt(plain[:start]), "stop")
    assert stopping.tokens == plain[: end + 1]
    assert straddling.text == spelt(straddling.tokens)
    assert set(straddling.text[1:-1]) == set("äéöü")
    whole = server.complete(**straddling.body | {"stream": False})
    assert whole["choices"][0]["text"] == straddling.text


def test_a_burst_runs_all_at_once_and_its_gauges_fall_when_it_leaves_at_once(server):
    count, instances = 300, server.instances().keys()
    cancelled, body = server.metrics()["requests_total cancelled"], json.dumps(ENDLESS)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
    address = "127.0.0.1", httpx.URL(server.url).port
    with ExitStack() as clients:
        for _ in range(count):
            clients.enter_context(socket.create_connection(address)).sendall((head + body).encode())
        wait_for(lambda: sum(i["running"] for i in server.instances().values()) == count, 60)
        assert server.metrics()["instance_requests"] == count
    server.wait_until_idle()
    metrics = dict(server.metrics())
    assert metrics["instance_requests"] == 0
    assert metrics["requests_total cancelled"] == cancelled + count
    assert server.instances().keys() == instances


def test_an_instance_that_gets_sigterm_while_it_is_scaled_in_hands_over_and_stays_gone(server):
    bodies = [ENDLESS | {"prompt": [n] * 400, "temperature": 1, "seed": n} for n in (1, 2)]
    streams = [server.stream(**body).until(1) for body in bodies]
    instances = server.instances()
    (leaving,) = server.post("scale", instances=1).json()["draining"]
    (moving,) = [s for s in streams if s.summary["attempts"][0]["instance"] == leaving]
    os.kill(pid := instances[leaving]["pid"], signal.SIGTERM)
    wait_for(lambda: is_gone(pid))
    moving.until(len(moving.tokens) + 5)
    for stream in streams:
        stream.leave()

    moved = moving.summary["attempts"][1]
    assert (moved["reason"], moved["computed_tokens"]) == ("drain", 1)
    calm = {"stream": False, "max_tokens": len(moving.tokens), "cache_salt": "calm"}
    assert moving.tokens == server.tokens(**moving.body | calm)
    assert {i["id"] for i in server.get("instances")["instances"]} == instances.keys() - {leaving}


def test_a_parent_that_is_killed_after_a_copy_leaves_no_process_socket_or_shared_memory(server):
    """It ends the server, so it comes last."""
    stream = server.stream(**ENDLESS | {"prompt": [1] * 40}).until(1)
    assert server.post(f"requests/{stream.id}/migrate").json()["attempts"][1]["fetched_bytes"]
    parent = psutil.Process(server.process.pid)
    family = [parent, *parent.children(recursive=True)]
    sockets = {Path(s.laddr) for p in family for s in p.net_connections("unix") if s.laddr}
    maps = [m.path for p in family for m in p.memory_maps()] if psutil.LINUX else []
    files = {path for path in sockets if path.is_absolute()}
    files |= {Path(path) for path in maps if path.startswith("/dev/shm")}
    assert any(path.exists() for path in files)
    server.process.kill()
    wait_for(lambda: all(is_gone(process.pid) for process in family))
    assert [path for path in files if path.exists()] == []
