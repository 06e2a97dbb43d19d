import copy
import json

import pytest
import torch

from kvferry.config.files import cache_folder
from kvferry.engines.torch.linear import timing
from kvferry.engines.torch.linear.kernels import Kernel, working_kernels
from kvferry.engines.torch.linear.layers import lay_out, speed_up
from kvferry.engines.torch.linear.timing import ROW_COUNTS, choose_kernels, fastest

TOLERANCES = {torch.float32: 1e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}
WEIGHTS = [torch.zeros(256, 256).T]


@pytest.fixture(params=[1, 3])
def _threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def costing(monkeypatch):
    """Makes a kernel whose calls take a given time, on a clock that only they move."""
    spent = []
    monkeypatch.setattr(timing.time, "thread_time", lambda: sum(spent))
    return lambda cost, **limit: Kernel(lambda rows, _: spent.append(cost(len(rows))), **limit)


@pytest.mark.usefixtures("_threads")
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("outputs", "inputs"), [(7, 2), (33, 101), (4100, 256)])
def test_every_kernel_computes_the_product(dtype, outputs, inputs):
    torch.manual_seed(0)
    weight = (torch.randn(inputs, outputs) / inputs**0.5).to(dtype).T
    kernels = working_kernels(dtype)
    assert kernels.keys() > {"long bags", "short bags"}
    assert next(iter(kernels.values())).most_rows is None
    for kernel in kernels.values():
        for rows in filter(kernel.takes, (1, 3, 4, 17)):
            batch = torch.randn(inputs, rows).to(dtype).T
            product = kernel.multiply(batch, weight)
            assert product.dtype == dtype
            expected = batch.double() @ weight.double().T
            torch.testing.assert_close(product.double(), expected, atol=TOLERANCES[dtype], rtol=0)


@pytest.mark.parametrize("dtype", TOLERANCES)
@torch.inference_mode()
def test_a_timed_layer_gives_what_it_gave_before_for_any_number_of_rows(dtype):
    torch.manual_seed(0)
    ours = copy.deepcopy(stock := torch.nn.Linear(256, 300, dtype=dtype))
    lay_out(ours)
    speed_up(ours)
    for rows in (0, 1, 2, 3, 5, 16, 17, 65):
        batch = torch.randn(1, rows, 256).to(dtype)
        torch.testing.assert_close(ours(batch), stock(batch), atol=TOLERANCES[dtype], rtol=0)


def test_each_number_of_rows_gets_the_fastest_kernel_that_takes_it(costing):
    kernels = {
        "default": costing(lambda rows: 20),
        "few": costing(lambda rows: 2 * rows),
        "one": costing(lambda rows: 1, most_rows=1),
    }
    assert choose_kernels(kernels, WEIGHTS) == ["one", "few", "few", "few", "default", "default"]


def test_neither_a_near_tie_nor_one_slow_round_displaces_the_default():
    assert fastest({"default": [100, 100, 900], "other": [99, 99, 99]}) == "default"


def test_a_later_instance_keeps_the_choices_unless_the_cpu_differs(costing, monkeypatch):
    first = choose_kernels({"a": costing(lambda _: 2), "b": costing(lambda _: 1)}, WEIGHTS)
    reversed_speeds = {"a": costing(lambda _: 1), "b": costing(lambda _: 2)}
    assert choose_kernels(reversed_speeds, WEIGHTS) == first == ["b"] * len(ROW_COUNTS)
    monkeypatch.setenv("FBGEMM_ENABLE_INSTRUCTIONS", "another")
    assert set(choose_kernels(reversed_speeds, WEIGHTS)) == {"a"}


@pytest.mark.parametrize("damage", ["", '["b"', '["b"]', json.dumps(["c"] * len(ROW_COUNTS))])
def test_damaged_choices_are_timed_again(costing, damage):
    kernels = {"a": costing(lambda _: 2), "b": costing(lambda _: 1)}
    choices = choose_kernels(kernels, WEIGHTS)
    (path,) = cache_folder("kernels").glob("*.json")
    path.write_text(damage)
    assert choose_kernels(kernels, WEIGHTS) == choices == json.loads(path.read_text())


def test_instances_that_cant_save_their_choices_agree_on_the_default(costing, tmp_path):
    (tmp_path / "cache").write_text("a file in the folder's place")
    kernels = {"a": costing(lambda _: 2), "b": costing(lambda _: 1)}
    assert set(choose_kernels(kernels, WEIGHTS)) == {"a"}
