"""Which adapters a vLLM is told to load and unload."""

import asyncio
import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from kvferry.engines.settings import EngineSettings
from kvferry.engines.vllm import adapters as module
from kvferry.engines.vllm.adapters import Adapters
from kvferry.models.adapter import CONFIG_FILE, WEIGHTS_FILE, find_adapter
from kvferry.models.model import Model
from kvferry.protocol.errors import EngineError, RefusalError


class FakeVllm:
    def __init__(self):
        self.weights, self.loads, self.error = {}, 0, None

    async def text(self, path, body):
        await asyncio.sleep(0)
        if self.error:
            raise self.error
        if path == "/v1/unload_lora_adapter":
            del self.weights[body["lora_name"]]
            return
        assert body["lora_name"] not in self.weights
        self.weights[body["lora_name"]] = Path(body["lora_path"], WEIGHTS_FILE)
        self.loads += 1


@pytest.fixture
def vllm():
    return FakeVllm()


@pytest.fixture
def adapters(vllm, tmp_path):
    settings = EngineSettings(enable_lora=True, max_loras=2, max_lora_rank=2)
    return Adapters(vllm, tmp_path / "private", settings, on_gpu=True)


@pytest.fixture
def save(tmp_path):
    def save(name, value, rank=1):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        (folder / CONFIG_FILE).write_text(json.dumps({"peft_type": "LORA", "r": rank}))
        ones = np.full((rank, rank), value, np.float32)
        save_file({f"q_proj.lora_{part}.weight": ones for part in "AB"}, folder / WEIGHTS_FILE)
        return find_adapter(name, str(folder), Model("m", str(tmp_path), False, {}, {}), "m")

    return save


async def use(adapters, adapter):
    async with adapters.using(adapter) as model:
        return model


def test_jobs_that_race_load_it_once_though_the_first_is_cancelled(adapters, vllm, save):
    adapter = save("a", 1)

    async def race():
        first, *others = [asyncio.create_task(use(adapters, adapter)) for _ in range(4)]
        await asyncio.sleep(0)
        assert adapters.loaded == set()
        first.cancel()
        return await asyncio.gather(*others)

    assert asyncio.run(race()) == [adapter.digest] * 3
    assert (vllm.loads, adapters.loaded) == (1, {adapter.digest})
    original = Path(adapter.path, WEIGHTS_FILE).read_bytes()
    save("a", 2)
    assert vllm.weights[adapter.digest].read_bytes() == original


@pytest.mark.parametrize(("linger_s", "kept"), [(0, "ad"), (1000, "abcd")])
def test_only_adapters_that_are_long_unused_make_room(
    adapters, vllm, save, monkeypatch, tmp_path, linger_s, kept
):
    monkeypatch.setattr(module, "_LINGER_S", linger_s)
    saved = {name: save(name, value) for value, name in enumerate("abcd")}

    async def run():
        async with adapters.using(saved["a"]):
            for name in "bcbd":
                await use(adapters, saved[name])

    asyncio.run(run())
    on_disk = {folder.name for folder in (tmp_path / "private").iterdir()}
    assert adapters.loaded == vllm.weights.keys() == on_disk == {saved[n].digest for n in kept}


def test_a_bad_adapter_is_refused_and_is_tried_again_by_the_next_job(adapters, vllm, save):
    async def refusal(adapter):
        with pytest.raises(RefusalError) as caught:
            await use(adapters, adapter)
        assert adapters.loaded == set()
        return str(caught.value)

    async def run():
        assert "Raise --max-lora-rank" in await refusal(save("wide", 1, rank=3))
        adapter = save("a", 1)
        save("a", 2)
        assert "have changed" in await refusal(adapter)
        save("a", 1)
        vllm.error = EngineError("no such layer")
        assert await refusal(adapter) == "The adapter a can't be loaded: no such layer"
        vllm.error = None
        assert await use(adapters, adapter) == adapter.digest

    asyncio.run(run())
