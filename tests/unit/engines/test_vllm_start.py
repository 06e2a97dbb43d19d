"""How a vLLM is started: its flags, its environment, and its turn on a GPU."""

import asyncio
import secrets
from dataclasses import replace

import pytest

from kvferry.engines.plan import DeviceAssignment, Plan
from kvferry.engines.settings import EngineSettings
from kvferry.engines.vllm.command import make_command
from kvferry.engines.vllm.devices import starting_in_turn
from kvferry.engines.vllm.process import VllmProcess
from kvferry.models.model import Model
from kvferry.protocol.errors import EngineError, UsageError

GPU = DeviceAssignment(("cuda:0",), sharers=2)
OLD_VLLM = """#!/bin/sh
for flag; do case $flag in --language-model-only | --typo)
  echo "vllm: error: unrecognized arguments: $flag"; exit 2;;
esac; done
echo "RuntimeError: it got past its flags"; exit 1
"""


def command(folder, *engine_args, program="vllm"):
    settings = EngineSettings(engine_args=engine_args, vllm_command=str(program))
    return make_command(Plan(Model("m", "m", False, {}, {}), settings, [GPU], 9, 9), GPU, folder)


@pytest.mark.parametrize(
    ("given", "kept"),
    [("expandable_segments:True", None), ("a:[1,2],expandable_segments:True,b:3", "a:[1,2],b:3")],
)
def test_expandable_segments_are_not_inherited(tmp_path, monkeypatch, given, kept):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", given)
    assert command(tmp_path).environment.get("PYTORCH_CUDA_ALLOC_CONF") == kept


@pytest.mark.parametrize(
    ("flag", "offline"), [("--seed=1", "1"), ("--speculative_config.model=d", None), ("-sc", None)]
)
def test_only_a_draft_model_may_be_downloaded(tmp_path, monkeypatch, flag, offline):
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    assert command(tmp_path, flag).environment.get("HF_HUB_OFFLINE") == offline


@pytest.mark.parametrize(
    ("given", "kind", "named"),
    [((), EngineError, "it got past its flags"), (("--typo",), UsageError, "arguments: --typo")],
)
def test_a_flag_that_vllm_lacks_is_dropped_unless_it_is_the_users(tmp_path, given, kind, named):
    (program := tmp_path / "vllm").write_text(OLD_VLLM)
    program.chmod(0o755)
    made = command(tmp_path, *given, program=program)
    assert "--language-model-only" in made.argv

    async def run():
        process = VllmProcess(replace(made, socket=tmp_path))
        while True:
            await process.check()
            await asyncio.sleep(0.01)

    with pytest.raises(kind, match=named):
        asyncio.run(run())


def test_only_those_that_share_a_gpu_start_in_turn(monkeypatch):
    events, prefix = [], secrets.token_hex(4)

    async def start(name, *gpus):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(prefix + gpu for gpu in gpus))
        async with starting_in_turn(GPU):
            events.append(f"{name} loads")
            await asyncio.sleep(0)
            events.append(f"{name} serves")

    async def run():
        await asyncio.gather(start("a", "0", "1"), start("b", "1"), start("c", "2"))

    asyncio.run(run())
    assert events == ["a loads", "c loads", "a serves", "c serves", "b loads", "b serves"]
