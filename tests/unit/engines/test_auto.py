"""`--engine auto`."""

import pytest

from kvferry.engines.auto import choose_engine
from kvferry.engines.settings import EngineSettings
from kvferry.protocol.errors import UsageError


@pytest.fixture(autouse=True)
def a_gpu_and_a_vllm(tmp_path, monkeypatch):
    (tmp_path / "vllm").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")


def chosen(cluster_gpus=None, flag=None, **fields):
    return choose_engine(EngineSettings(**fields), lambda: cluster_gpus, flag).engine


def test_it_is_vllm_only_with_both_a_gpu_and_the_command(tmp_path, monkeypatch):
    assert chosen() == chosen(tensor_parallel_size=2) == "vllm"
    assert chosen(vllm_command="absent") == "torch"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert chosen() == chosen(vllm_command=str(tmp_path / "vllm")) == "torch"


def test_on_ray_the_clusters_gpus_count(monkeypatch):
    assert chosen(cluster_gpus=0) == "torch"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert chosen(cluster_gpus=8) == "vllm"


def test_a_command_line_that_was_written_for_torch_still_gets_it():
    assert chosen(engine="torch") == chosen(device="cpu") == "torch"
    assert chosen(preemption_mode="swap") == chosen(flag="--migration-backend nccl") == "torch"


def test_a_refusal_of_a_flag_for_vllm_says_why_torch_was_chosen():
    with pytest.raises(UsageError, match=r"is for --engine vllm, not torch.* there is no GPU"):
        chosen(cluster_gpus=0, tensor_parallel_size=2)
