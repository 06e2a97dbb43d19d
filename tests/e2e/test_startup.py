"""What each process imports and is told, and how the probes answer while a server starts."""

import secrets
import socket
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest

from kvferry.models.model import find_model
from tests.features import CHAT, TOOLS
from tests.harness.server import Server, environment_with, wait_for
from tests.harness.upstream import remote, stand_in
from tests.models import SMOL

RECORD_IMPORTS = """
import os, sys
record = open(os.path.join(os.path.dirname(__file__), f"{os.getpid()}.imports"), "a", buffering=1)

def hook(event, arguments):
    if event == "exec":
        record.write(f"{getattr(arguments[0], 'co_filename', '')}\\n")

sys.addaudithook(hook)
"""
HIDE_TORCH = 'sys.modules["torch"] = None\n'

SLOW_STEPS = "model", "tokenizer", "instance"
BLOCK = """
import pathlib, sys, time
folder = pathlib.Path(__file__).parent
steps = {"generation_config.json": "model", "tokenizer_config.json": "tokenizer"}

def block(step):
    (folder / f"{step}.blocked").touch()
    while not (folder / f"{step}.released").exists():
        time.sleep(0.01)

def hook(event, arguments):
    if event == "open" and (step := steps.get(str(arguments[0]).rpartition("/")[2])):
        block(step)

if sys.orig_argv[-1] == "instance":
    block("instance")
sys.addaudithook(hook)
"""
"""Blocks looking up the model, loading its tokenizer and starting an instance, until released."""


@contextmanager
def with_two_gateways(engine, *flags, **options):
    flags = "--gateways", 2, *flags
    if engine == "sim":
        starting = Server("--engine", "sim", *flags, **options)
    else:
        starting = remote([stand_in("sglang")], *flags, **options)
    with starting as server:
        yield server


def pids_by_role(server):
    status = server.get("instances")
    pids = {role: [one["pid"] for one in status[role]] for role in ("instances", "gateways")}
    return pids | {"scheduler": [status["scheduler"]["pid"]]}


def chat_through_each_gateway(server):
    gateways = set()

    def has_reached_both():
        body = {"messages": CHAT, "tools": TOOLS, "max_tokens": 3, "ignore_eos": True}
        reply = server.http.post("/v1/chat/completions", json=body).raise_for_status().json()
        assert reply["usage"]["completion_tokens"] == 3
        gateways.add(server.get(f"requests/{reply['id']}")["gateway"])
        return len(gateways) == 2

    wait_for(has_reached_both)


@pytest.mark.parametrize("has_torch", [True, False], ids=["torch installed", "torch missing"])
@pytest.mark.parametrize("engine", ["sim", "remote"])
def test_no_process_imports_torch_or_the_benchmarks(tmp_path, engine, has_torch):
    (tmp_path / "sitecustomize.py").write_text(RECORD_IMPORTS + HIDE_TORCH * (not has_torch))
    with with_two_gateways(engine, env=environment_with(tmp_path)) as server:
        chat_through_each_gateway(server)
        pids = {server.pid}.union(*pids_by_role(server).values())
        assert "Traceback" not in server.log
    imports = {int(file.stem): file.read_text().splitlines() for file in tmp_path.glob("*.imports")}
    for pid in pids:
        assert any("/kvferry/protocol/" in file for file in imports[pid])
    unwanted = "/site-packages/torch/", "/kvferry/bench/"
    found = {part for part in unwanted for files in imports.values() if part in "".join(files)}
    assert not found


@pytest.mark.parametrize("gateways", [1, 2])
def test_a_starting_server_is_healthy_but_not_ready_at_each_slow_step(tmp_path, gateways):
    def status(path):
        with suppress(httpx.ConnectError):
            return http.get(f"http://127.0.0.1:{port}{path}").status_code

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (tmp_path / "sitecustomize.py").write_text(BLOCK)
    flags = "--engine", "sim", "--instances", 1, "--gateways", gateways, "--port", port
    server = Server(*flags, model=find_model(SMOL).folder, env=environment_with(tmp_path))
    with ExitStack() as stack:
        stack.push(server)
        http = stack.enter_context(httpx.Client(timeout=60, trust_env=False))
        for step in SLOW_STEPS:
            wait_for((tmp_path / f"{step}.blocked").exists)
            assert (wait_for(lambda: status("/health")), status("/ready")) == (200, 503), step
            (tmp_path / f"{step}.released").touch()
        wait_for(lambda: status("/ready") == 200)
        assert status("/health") == 200


def holds(pid, text):
    """Whether the text is in the process's writable memory, which includes its environment."""
    with Path(f"/proc/{pid}/mem").open("rb", buffering=0) as memory:
        for region in psutil.Process(pid).memory_maps(grouped=False):
            if region.perms.startswith("rw") and region.rss:
                start, end = (int(address, 16) for address in region.addr.split("-"))
                with suppress(OSError):  # The process has freed it since.
                    memory.seek(start)
                    if text.encode() in memory.read(end - start):
                        return True
    return False


@pytest.mark.skipif(not psutil.LINUX, reason="It reads the memory of the server's processes.")
@pytest.mark.parametrize("given_in", ["flags", "environment"])
def test_the_api_and_admin_keys_reach_gateways_but_no_instance_or_scheduler(tmp_path, given_in):
    api_key, admin_key = secrets.token_hex(), secrets.token_hex()
    flags, variables = ("--api-key", api_key, "--admin-key", admin_key), {}
    if given_in == "environment":
        flags, variables = (), {"KVFERRY_API_KEY": api_key, "KVFERRY_ADMIN_KEY": admin_key}
    environment = environment_with(tmp_path, **variables)
    with with_two_gateways("sim", *flags, key=admin_key, env=environment) as server:
        body, headers = {"prompt": "a"}, {"Authorization": f"Bearer {api_key}"}
        server.http.post("/v1/completions", json=body, headers=headers).raise_for_status()
        found = {
            role: {holds(pid, key) for pid in pids for key in (api_key, admin_key)}
            for role, pids in pids_by_role(server).items()
        }
    assert found == {"gateways": {True}, "instances": {False}, "scheduler": {False}}
