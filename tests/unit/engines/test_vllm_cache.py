"""How vLLM's pages are named, tracked and copied."""

from types import SimpleNamespace

import pytest
import torch

from kvferry.engines.vllm.cache.block_index import BlockIndex
from kvferry.engines.vllm.cache.pages import PageGroup, PageLayout
from kvferry.engines.vllm.cache.shards import BlockShards
from kvferry.protocol.block_hashes import HashChain

FULL, WINDOW, STATE = PageGroup(8), PageGroup(4, reach=9), PageGroup(8, 1, is_recurrent=True)
CHAIN = HashChain(b"root", list(range(100)), 8)


def test_a_prefix_needs_every_full_page_its_last_window_and_one_state():
    pages = PageLayout((FULL, WINDOW, STATE)).pages(8, 32)
    assert pages == [(1, 5), (1, 6), (1, 7), (2, 3), (0, 1), (0, 2), (0, 3)]


def test_with_one_group_a_page_has_its_blocks_hash():
    layout = PageLayout((FULL,))
    hashes = layout.hashes(CHAIN, layout.pages(8, 19), 19)
    assert hashes == [CHAIN.full(1), CHAIN.ending_at(19)]


@pytest.mark.parametrize("end", [72, 80])
def test_what_is_stored_serves_either_of_the_last_two_block_ends(end):
    layout = PageLayout((FULL, WINDOW, STATE))
    runs = layout.runs_to_store([CHAIN.full(index) for index in range(10)])
    needed = layout.hashes(CHAIN, layout.pages(0, end), end)
    assert len(set(needed)) == len(needed)
    assert set(needed) <= {page_hash for run in runs for page_hash in run}
    assert list(map(len, runs)) == [10, 6, 2]


def test_a_block_that_was_reused_is_never_mistaken_for_its_former_self():
    watchers = []
    pool = SimpleNamespace(touch=list, unpin_blocks=lambda _, on_reuse: watchers.append(on_reuse))
    index, block = BlockIndex(pool), SimpleNamespace(block_id=3)
    index.add(b"hash", use := index.watch(1, block))
    before = index.locate([b"hash", b"absent", b"hash"])
    assert [location for location, _ in before] == [(1, 3)]
    watchers.pop()(block)
    index.add(b"hash", use)
    assert index.locate([b"hash"]) == []
    index.add(b"hash", index.watch(1, block))
    assert [] != index.locate([b"hash"]) != before


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_a_shard_moves_whole_from_a_strided_cache_of_split_blocks(dtype):
    def caches(seed):
        raw = torch.randn(6, 2, 4, 3, 8, generator=torch.manual_seed(seed)).to(dtype)
        return [raw[:, layer].transpose(1, 2) for layer in range(2)]

    source, target, untouched = caches(0), caches(1), caches(1)
    data = BlockShards([source], blocks=3).read([(0, 2)])
    BlockShards([target], blocks=3).write([(0, 0)], data)
    for theirs, ours, before in zip(source, target, untouched, strict=True):
        assert torch.equal(ours[:2].float(), theirs[4:].float())
        assert torch.equal(ours[2:].float(), before[2:].float())
