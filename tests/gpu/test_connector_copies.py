"""The copies of vLLM's connector, on tensors that are laid out as a hybrid model's cache is."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kvferry.engines.vllm.cache.shards import BlockShards

BLOCKS, PAGE_BYTES = 8, 4096


class Cache:
    """Two groups overlay one allocation. The second has raw states, and one layer fewer."""

    def __init__(self, device, seed):
        shape, generator = (2, BLOCKS, PAGE_BYTES), torch.Generator().manual_seed(seed)
        self.raw = torch.randint(256, shape, dtype=torch.uint8, generator=generator).to(device)
        attention = [
            layer.view(torch.bfloat16).view(2 * BLOCKS, 4, 2, -1).transpose(1, 2)
            for layer in self.raw
        ]
        state = self.raw[0].view(torch.int8).view(BLOCKS, 1, 1, PAGE_BYTES)
        self.shards = BlockShards([attention, [state]], BLOCKS)


@pytest.fixture
def on_a_thread():
    with ThreadPoolExecutor(1) as thread:
        yield lambda function, *args: thread.submit(function, *args).result()


def test_pages_of_each_group_move_on_another_thread_and_nothing_else_changes(device, on_a_thread):
    source, target = Cache(device, 0), Cache(device, 1)
    expected = target.raw.cpu().clone()
    expected[:, [5, 0]], expected[0, 7] = source.raw[:, [1, 3]].cpu(), source.raw[0, 2].cpu()
    pages = on_a_thread(source.shards.read, [(0, 1), (1, 2), (0, 3)])
    assert [len(page) for page in pages] == [2 * PAGE_BYTES] * 3
    assert bytes(pages[1][PAGE_BYTES:]) == bytes(PAGE_BYTES)
    on_a_thread(target.shards.write, [(0, 5), (1, 7), (0, 0)], pages)
    assert torch.equal(target.raw.cpu(), expected)


def test_a_staged_tail_is_placed_in_order_with_the_steps_own_work(device, on_a_thread):
    source, target = Cache(device, 0), Cache(device, 1)
    rows = on_a_thread(target.shards.stage, source.shards.read([(0, 1), (0, 2)]))
    target.raw.zero_()
    target.shards.place([None, (0, 4)], rows)
    expected = torch.zeros_like(target.raw)
    expected[:, 4] = source.raw[:, 2]
    assert torch.equal(target.raw, expected)


def test_pages_that_were_read_outlast_later_reads(device):
    cache = Cache(device, 0)
    (first,) = cache.shards.read([(1, 0)])
    for block in range(1, BLOCKS):
        cache.shards.read([(1, block)])
    assert bytes(first[:PAGE_BYTES]) == cache.raw[0, 0].cpu().numpy().tobytes()
