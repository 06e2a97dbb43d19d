"""What can't work on this cluster is refused at the start, with the way out."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest

from kvferry.__main__ import make_parser
from kvferry.cli.config import options
from kvferry.engines.plan import DeviceAssignment, Plan
from kvferry.engines.torch.devices import assign_devices
from kvferry.launcher.checks import check_plan, check_settings
from kvferry.launcher.settings import ServeSettings
from kvferry.models.model import Model
from kvferry.protocol.errors import UsageError
from kvferry.rpc.config import read_secret

MODEL = Model("m", "/no/such/folder", on_hub=False, config={}, generation_config={})
CPU, GPU = DeviceAssignment(), DeviceAssignment(("cuda:0",))


def check(flags, assignment=CPU, machines=1):
    args = make_parser().parse_args(["serve", "m", *flags.split()])
    check_settings(settings := options.load(ServeSettings, args, {}))
    engine = settings.engine
    planned = replace(engine, engine="torch") if engine.engine == "auto" else engine
    check_plan(settings, Plan(MODEL, planned, [assignment], 9, 9), machines)


@pytest.mark.parametrize(
    ("flags", "assignment", "named"),
    [
        ("--ray-address auto", CPU, "--ray-address needs --runtime ray"),
        ("--unit-size 2", CPU, "a multiple of --unit-size"),
        ("--unit-size 2 --max-instances 5", CPU, "Give --max-instances a multiple"),
        ("--min-instances 4 --max-instances 2", CPU, "more than --max-instances"),
        ("--instances 8 --max-instances 4", CPU, "out of bounds, with --max-instances 4"),
        ("--instances 1 --min-instances 2", CPU, "out of bounds, with --min-instances 2"),
        ("--disaggregate static --instances 1", CPU, "a unit for each side"),
        ("--min-instances 1 --max-instances 2", GPU, "GPUs hold 1"),
        (
            "--engine vllm --enable-expert-parallel --unit-size 2 --instances 2 --runtime ray",
            replace(GPU, sharers=2),
            "can't share a GPU",
        ),
        ("--engine remote --kv-store redis://127.0.0.1", CPU, "--kv-store isn't for"),
        ("--otlp-traces-endpoint 127.0.0.1:4317", CPU, "must be a collector's HTTP URL"),
        ("--observer a:B --no-observe", CPU, "no events"),
        ("--pd-ratio 0:1", CPU, "--pd-ratio must be two whole numbers"),
        ("--pd-ratio 1.5", CPU, "--pd-ratio must be two whole numbers"),
        ("--engine remote --disaggregate static", CPU, "--disaggregate isn't for --engine remote"),
        ("--engine remote --max-instances 4", CPU, "--max-instances isn't for --engine remote"),
        ("--output-queue rayqueue", CPU, "rayqueue needs --runtime ray"),
        ("--migration-backend rayrpc", CPU, "rayrpc needs --runtime ray"),
        ("--runtime ray --device cuda:1", GPU, "cordon the others"),
        ("--runtime ray --gpus-per-instance 1.5", GPU, "whole number"),
        ("--migration-backend nccl", CPU, "needs a CUDA device.*Use shm or tcp"),
        ("--migration-backend nccl", replace(GPU, sharers=2), "a GPU for each instance"),
        ("--migration-backend nccl --engine vllm", GPU, "is for --engine torch"),
        ("--migration-backend tcp --kvtransfer-protocol rdma", CPU, "kvtransfer or auto"),
    ],
)
def test_settings_that_cant_go_together(flags, assignment, named):
    with pytest.raises(UsageError, match=named):
        check(flags, assignment)


def test_settings_that_can():
    check("--migration-backend nccl", GPU)
    check("--runtime ray --ray-address auto --output-queue rayqueue", machines=2)


def test_rdma_without_a_device(monkeypatch):
    monkeypatch.setattr(Path, "glob", lambda *_: [])
    with pytest.raises(UsageError, match="needs an RDMA device"):
        check("--kvtransfer-protocol rdma")


@pytest.mark.parametrize(
    ("flags", "module", "extra"),
    [
        ("--runtime ray", "ray", "ray"),
        ("--migration-backend grpc", "grpc", "grpc"),
        ("--migration-backend kvtransfer", "nixl_cu12", "nixl"),
    ],
)
def test_a_missing_extra(monkeypatch, flags, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UsageError, match=rf"pip install '\.\[{extra}\]'"):
        check(flags)


def test_a_secret_is_its_file_less_the_line_end_and_is_not_short(tmp_path):
    file = tmp_path / "secret"
    with pytest.raises(UsageError, match="Can't read"):
        read_secret(str(file))
    for end in (b"", b"\n", b"\r\n"):
        file.write_bytes(b"0123456789abcdef" + end)
        assert read_secret(str(file)).key == b"0123456789abcdef"
    file.write_text("hunter2\n")
    with pytest.raises(UsageError, match="has 7 bytes"):
        read_secret(str(file))


def test_a_local_model_that_another_node_lacks():
    with pytest.raises(UsageError, match="no folder /no/such/folder"):
        MODEL.on_this_node()


def test_device_assignments_on_ray_follow_the_clusters_gpus_and_not_this_machines():
    assert [assignment.gpus for assignment in assign_devices("auto", None, cluster_gpus=3)] == [
        1,
        1,
        1,
    ]
    assert [assignment.sharers for assignment in assign_devices("auto", 3, cluster_gpus=2)] == [
        2,
        1,
        2,
    ]
    with pytest.raises(UsageError, match="the Ray cluster has none"):
        assign_devices("cuda", None, cluster_gpus=0)
