"""The parts of the vllm engine that need no vLLM. `./run test vllm` has the rest."""

import sys

import pytest

from kvferry.engines.plan import Plan, engine_kind
from kvferry.engines.settings import EngineSettings
from kvferry.engines.vllm.command import check_plan, checked_args, make_command
from kvferry.engines.vllm.devices import assign_devices, visible_gpus
from kvferry.models.model import Model, Vocabulary
from kvferry.models.pooling import Pooling
from kvferry.protocol.errors import UsageError

MODEL = Model("m", "m", False, {}, {})


def program(path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return str(path)


def assignments(gpus, instances=None, **fields):
    return assign_devices(EngineSettings(**fields), instances, list(gpus), has_cpu_build=False)


@pytest.mark.parametrize(
    ("script", "named"),
    [
        ("echo 'ImportError: libcuda' >&2; exit 1", "no version of vLLM: ImportError: libcuda"),
        (None, "there is no program"),
    ],
)
def test_a_missing_or_broken_vllm_is_refused_at_start(tmp_path, script, named):
    command = program(tmp_path / "vllm", script) if script else str(tmp_path / "vllm")
    settings = EngineSettings(engine="vllm", vllm_command=command)
    with pytest.raises(UsageError, match=named):
        engine_kind(settings).plan(MODEL, settings, None, Vocabulary(9, "m"))


def test_a_version_that_is_newer_than_any_tested_is_accepted(tmp_path):
    command = program(tmp_path / "vllm", "echo 'INFO 1.2 starting'; echo 7.1.0+cpu")
    settings = EngineSettings(engine="vllm", vllm_command=command)
    (tmp_path / "model.safetensors").touch()
    model = Model("m", str(tmp_path), False, {}, {})
    plan = engine_kind(settings).plan(model, settings, None, Vocabulary(9, "m"))
    assert plan.version == "7.1.0+cpu"


def test_the_version_of_an_installed_vllm_is_read_without_importing_it(tmp_path, monkeypatch):
    (package := tmp_path / "vllm-7.2.0+cpu.dist-info").mkdir()
    (package / "METADATA").write_text("Name: vllm\nVersion: 7.2.0+cpu\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    script = f"#!{sys.executable}\nimport sys\nfrom vllm.entrypoints.cli.main import main\n"
    (command := tmp_path / "program").write_text(script)
    command.chmod(0o755)
    settings = EngineSettings(engine="vllm", vllm_command=str(command))
    (tmp_path / "model.safetensors").touch()
    model = Model("m", str(tmp_path), False, {}, {})
    plan = engine_kind(settings).plan(model, settings, None, Vocabulary(9, "m"))
    assert plan.version == "7.2.0+cpu"


@pytest.mark.parametrize(
    ("fields", "length", "expected"),
    [
        ({}, 9000, ["2048"]),
        ({}, 2000, []),
        ({"max_num_batched_tokens": 4096}, 9000, []),
        ({"engine_args": ("--no-enable-chunked-prefill",)}, 9000, []),
        ({"engine_args": ("--long-prefill-token-threshold=0",)}, 9000, ["0"]),
    ],
)
def test_long_prompts_are_cut_unless_told_otherwise(tmp_path, fields, length, expected):
    plan = Plan(MODEL, EngineSettings(**fields), assignments("0"), 9, length)
    argv = make_command(plan, plan.assignments[0], tmp_path).argv
    assert [arg.partition("=")[2] for arg in argv if arg.startswith("--long-")] == expected


def test_gpus_are_those_that_the_environment_or_the_driver_names(tmp_path, monkeypatch):
    program(tmp_path / "nvidia-smi", "echo 'GPU 0: H100 (UUID: GPU-a)'; echo 'GPU 1: H100'")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert visible_gpus() == ["0", "1"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, GPU-b")
    assert visible_gpus() == ["3", "GPU-b"]


def test_each_instance_gets_its_own_gpus_as_far_as_they_go():
    def visible(*args, **fields):
        return [
            (s.environment["CUDA_VISIBLE_DEVICES"], s.sharers) for s in assignments(*args, **fields)
        ]

    assert visible("34567", tensor_parallel_size=2) == [("3,4", 1), ("5,6", 1)]
    assert visible("34", instances=3) == [("3", 2), ("4", 1), ("3", 2)]
    assert visible("34", device="cuda:1") == [("4", 1)]
    with pytest.raises(UsageError, match="--tensor-parallel-size 4 needs"):
        assignments("34", tensor_parallel_size=4)


@pytest.mark.parametrize(
    ("given", "share"), [((), "=0.45"), (("--gpu_memory_utilization=0.3",), "=0.3")]
)
def test_instances_on_one_gpu_share_its_memory_unless_told_otherwise(tmp_path, given, share):
    plan = Plan(MODEL, EngineSettings(engine_args=given), assignments("0", instances=2), 9, 9)
    argv = make_command(plan, plan.assignments[0], tmp_path).argv
    (flag,) = [arg for arg in argv if arg.startswith("--gpu")]
    assert flag.endswith(share)


@pytest.mark.parametrize(
    "flag", ["--port=1", "-tp", "--pipeline-par", "--max_model_len 9", "--kv-transfer-config.x"]
)
def test_a_flag_of_vllms_that_kvferry_sets_is_refused(flag):
    with pytest.raises(UsageError, match="can't be passed on"):
        checked_args(("--enforce-eager", flag))


def test_a_flag_and_its_value_may_be_one_item():
    given = ("--seed 1", '--hf-overrides={"a": 1}', "two words")
    assert checked_args(given) == ("--seed", "1", '--hf-overrides={"a": 1}', "two words")


@pytest.mark.parametrize(
    ("fields", "flags", "has_route"),
    [
        ({}, [], "0"),
        (
            {"enable_lora": True, "max_lora_rank": 20},
            ["--enable-lora", "--max-loras=8", "--max-lora-rank=32"],
            "1",
        ),
    ],
)
def test_vllm_takes_adapters_only_if_kvferry_does(tmp_path, monkeypatch, fields, flags, has_route):
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    plan = Plan(MODEL, EngineSettings(**fields), assignments("0"), 9, 9)
    command = make_command(plan, plan.assignments[0], tmp_path)
    assert [arg for arg in command.argv if arg.startswith("--") and "-lora" in arg] == flags
    assert command.environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] == has_route


@pytest.mark.parametrize("modes", [("max",), ("cls", "mean")])
def test_a_pooling_that_vllm_lacks_is_refused(modes):
    with pytest.raises(UsageError, match="Use --engine torch"):
        check_plan(Plan(MODEL, EngineSettings(), [], 9, 9, pooling=Pooling(modes, 8, 9)))
