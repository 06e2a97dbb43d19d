"""Dividing made-up GPUs and cores among models."""

import random
from collections import Counter
from contextlib import suppress
from fractions import Fraction
from unittest.mock import Mock

import pytest

from kvferry.__main__ import make_parser
from kvferry.cli.serve import load_models
from kvferry.engines import cores
from kvferry.engines.plan import DeviceAssignment
from kvferry.launcher.models.gpus import GpuDemand, divide_gpus, packed, shared_by
from kvferry.launcher.models.planning import plan_model
from kvferry.launcher.models.shares import divide_machine
from kvferry.protocol.errors import UsageError
from tests.models import SMOL, save_tiny


def places(gpus, **demands):
    """For each model, its sharers and its first instances' GPUs."""
    return {
        name: (share.sharers, ["".join(d[-1] for d in one.devices) for one in share.first])
        for name, share in divide_gpus(demands, gpus).items()
    }


def fullest(assignments):
    used = Counter()
    for one in assignments:
        used.update(dict.fromkeys(one.devices, Fraction(1, one.sharers)))
    return max(used.values(), default=0)


def test_models_get_whole_gpus_while_those_last_and_then_the_last_listed_share():
    large, small = GpuDemand(1, gpus_each=2), GpuDemand(1)
    assert places(4, a=small, large=large, b=small) == {
        "large": (1, ["01"]),
        "a": (1, ["2"]),
        "b": (1, ["3"]),
    }
    assert places(2, a=small, b=small, c=small) == {
        "a": (1, ["0"]),
        "b": (2, ["1"]),
        "c": (2, ["1"]),
    }
    assert places(1, a=small, b=small, c=small) == dict.fromkeys("abc", (3, ["0"]))


def test_an_operators_share_and_device_are_kept():
    quarter, pinned = GpuDemand(2, sharers=4), GpuDemand(1, device="cuda:0")
    assert places(2, a=quarter, b=pinned) == {"a": (4, ["1", "1"]), "b": (1, ["0"])}


def test_models_at_zero_take_turns_in_room_that_is_left_for_one():
    always, on_demand = GpuDemand(1), GpuDemand(0)
    assert places(2, a=always, b=on_demand, c=on_demand) == {
        "a": (1, ["0"]),
        "b": (1, []),
        "c": (1, []),
    }
    assert places(1, a=always, b=on_demand) == {"a": (2, ["0"]), "b": (2, [])}


@pytest.mark.parametrize(
    ("demands", "named"),
    [
        ((GpuDemand(1, gpus_each=2), GpuDemand(1)), "a needs 1 instance on 2 GPUs each"),
        ((GpuDemand(2, sharers=1), GpuDemand(0, sharers=2)), "b needs 1 instance on 1/2 of 1 GPU"),
        ((GpuDemand(1), GpuDemand(1, device="cuda:5")), "b needs .* cuda:5"),
    ],
)
def test_models_that_cant_fit_are_refused(demands, named):
    with pytest.raises(UsageError, match=f"don't fit on 2 GPUs: .*{named}"):
        divide_gpus(dict(zip("ab", demands, strict=True)), 2)


def test_each_models_plan_has_its_share_of_the_gpus_and_the_cores(tmp_path, monkeypatch):
    save_tiny(tmp_path)
    (config := tmp_path / "kvferry.yaml").write_text(f"""
        engine: torch
        tokenizer: {SMOL}
        models:
          - {{model: {tmp_path}, served-model-name: large}}
          - {{model: {tmp_path}, served-model-name: small, instances: 2}}
          - {{model: {tmp_path}, served-model-name: host, device: cpu, max-instances: 3}}
    """)
    models = load_models(make_parser("serve").parse_args(["serve", "--config", str(config)]), {})
    shares = divide_machine({one.served_names[0]: one for one in models}, cluster_gpus=2)
    monkeypatch.setattr(cores, "usable_cores", lambda: 24)
    large, small, host = versions = [
        plan_model(settings, lambda: Mock(gpus=2, machines=1), share, is_serving=True)
        for settings, share in zip(models, shares.values(), strict=True)
    ]
    assert [one.sizes.first for one in versions] == [1, 2, 1]
    assert [(str(one), one.sharers) for one in large.assignments] == [("cuda:0", 1), ("cuda:1", 1)]
    free = packed(small.assignments, large.plan.assignments)
    assert [(str(one), one.sharers) for one in free] == [("cuda:1", 2)] * 2
    assert list(map(str, host.assignments)) == ["cpu"] * 3
    assert {a.environment["OMP_NUM_THREADS"] for one in versions for a in one.assignments} == {"4"}


def test_no_gpu_is_ever_promised_more_than_it_has_and_what_is_freed_can_be_taken():
    fits = 0
    for rng in map(random.Random, range(300)):
        gpus, shares = rng.randint(1, 8), {}
        demands = {
            name: GpuDemand(rng.randint(0, 3), 1, rng.choice((1, 1, 2)), rng.choice((None, 1, 3)))
            for name in "abcd"[: rng.randint(2, 4)]
        }
        with suppress(UsageError):
            shares = divide_gpus(demands, gpus)
        taken = [one for share in shares.values() for one in share.first]
        assert all(len(share.first) == demands[name].instances for name, share in shares.items())
        fits += bool(shares)
        for name in rng.choices(list(shares), k=20) if shares else ():
            size = demands[name].gpus_each
            names = [f"cuda:{n}" for n in range(gpus - gpus % size)]
            groups = [
                DeviceAssignment(tuple(names[n : n + size])) for n in range(0, len(names), size)
            ]
            candidates = shared_by(groups, shares[name].sharers)
            free = packed(candidates, taken)
            assert fullest(taken + free) <= 1
            assert all(fullest([*taken, *free, one]) > 1 for one in candidates)
            taken = taken + free[:1] if free else rng.sample(taken, len(taken) - 1)
    assert fits > 100
