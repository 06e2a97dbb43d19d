import subprocess
import sys

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from kvferry.instance.blocks.block_table import Admission, BlockTable
from kvferry.instance.blocks.device_pool import DevicePool
from kvferry.protocol.block_hashes import HashChain, root_hash

ROOT = root_hash("model")
NOW, LATER, NEVER = Admission


def computed(pool, tokens):
    table = BlockTable(pool, ROOT, tokens)
    assert table.reserve() is NOW
    table.advance(len(tokens))
    return table


def test_a_key_is_the_same_in_another_process():
    code = "from kvferry.protocol.block_hashes import *\n"
    code += "print(hash_block(root_hash('model'), [1, 2]).hex())"
    theirs = subprocess.check_output([sys.executable, "-c", code], text=True).strip()
    assert theirs == HashChain(ROOT, [1, 2], 2).full(0).hex()


def test_a_key_depends_on_the_model_the_salt_and_every_token_before():
    def key(root, tokens):
        return HashChain(root, tokens, 2).ending_at(len(tokens))

    hashes = [
        key(root, [1, 2, 3, 4]) for root in (ROOT, root_hash("other"), root_hash("model", "salt"))
    ]
    hashes += [key(ROOT, tokens) for tokens in ([0, 2, 3, 4], [1, 2, 3], [1, 2, 3, 0], [3, 4])]
    assert len(set(hashes)) == len(hashes)


def test_eviction_takes_a_sequences_tail_before_its_head():
    pool = DevicePool(4, 2)
    computed(pool, [1, 2, 3, 4, 5, 6]).release()
    computed(pool, [9, 9, 9]).release()
    again = BlockTable(pool, ROOT, [1, 2, 3, 4, 5, 6, 7])
    assert again.reserve() is NOW
    assert again.computed == 4


def test_a_block_that_two_sequences_computed_is_stored_once():
    pool = DevicePool(8, 2)
    twins = [BlockTable(pool, ROOT, [1, 2, 3, 4]) for _ in range(2)]
    assert all(table.reserve() is NOW for table in twins)
    for table in twins:
        table.advance(4)
    assert pool.held == 2


@pytest.mark.parametrize("is_swapped", [False, True], ids=["new", "swapped"])
@pytest.mark.parametrize("shares", [False, True], ids=["no prefix caching", "prefix caching"])
@pytest.mark.parametrize("watermark", [0, 1])
@pytest.mark.parametrize("lookahead", [0, 2])
def test_room_is_given_now_or_later(lookahead, watermark, shares, is_swapped):
    def answer(free_blocks):
        pool = DevicePool(2 + free_blocks, 4, host_blocks=9)
        table = BlockTable(pool, ROOT if shares else root_hash("model", "own"), [7] * 11)
        if is_swapped:
            table.reserve()
            table.advance(10)
            assert table.swap_out()
        computed(pool, [7] * 8)
        admission = table.reserve(watermark, lookahead)
        assert pool.held == 2 + (admission is NOW) * (1 if shares else 3)
        assert pool.host.held == (3 if is_swapped and admission is LATER else 0)
        return admission, table.computed

    # Two slots after the eleventh token take a fourth block.
    needed = (1 if shares else 3) + watermark + (lookahead == 2)
    assert answer(needed) == (NOW, 10 if is_swapped else 8 * shares)
    if needed > 1:
        assert answer(needed - 1) == (LATER, 0)


def test_only_what_exceeds_the_pool_is_never_admitted():
    pool = DevicePool(2, 4)
    assert BlockTable(pool, ROOT, [1] * 9).reserve() is NEVER
    assert BlockTable(pool, ROOT, [1] * 8).reserve(watermark=1, lookahead=2) is NOW
    assert BlockTable(pool, ROOT, [2]).reserve() is LATER


def test_lookahead_gets_the_slots_that_there_are_and_gives_back_the_unused():
    table = computed(pool := DevicePool(2, 4), [1, 2, 3])
    assert (table.stretch(2), pool.held) == (2, 2)
    assert table.stretch(9) == 5
    table.trim()
    assert pool.held == 1


def test_the_host_stores_a_shared_block_once_and_takes_all_of_a_sequence_or_none():
    pool = DevicePool(9, 2, host_blocks=4)
    first, second, third = (computed(pool, [1, 2, 3, 4, last]) for last in (5, 6, 7))
    assert (first.swap_out(), second.swap_out(), third.swap_out()) == (True, True, False)
    assert (pool.held, pool.host.held, len(pool.swaps)) == (0, 4, 4)


def test_an_evicted_prefix_comes_back_from_the_host():
    pool = DevicePool(3, 2, host_blocks=9)
    computed(pool, [1, 2, 3, 4]).release()
    computed(pool, [9] * 6).release()
    again = BlockTable(pool, ROOT, [1, 2, 3, 4, 5])
    assert (again.reserve(), again.computed) == (NOW, 4)


class Tables(RuleBasedStateMachine):
    """Writes each token's prefix into its slot, as an engine writes its KV."""

    @initialize(host_blocks=st.sampled_from([0, 3, 12]), lookahead=st.sampled_from([0, 2]))
    def start(self, host_blocks, lookahead):
        self.pool, self.lookahead = DevicePool(8, 2, host_blocks), lookahead
        self.tables, self.swapped = [], []
        self.slots, self.host_slots = {}, {}

    def copy(self):
        for to_host, block, host_block in self.pool.swaps:
            for offset in (0, 1):
                if to_host:
                    self.host_slots[host_block, offset] = self.slots.get((block, offset))
                else:
                    self.slots[block, offset] = self.host_slots[host_block, offset]
        self.pool.swaps.clear()

    @rule(tokens=st.lists(st.integers(0, 1), min_size=1, max_size=9), salt=st.sampled_from("aab"))
    def admit(self, tokens, salt):
        table = BlockTable(self.pool, root_hash("model", salt), tokens)
        if table.reserve(1, self.lookahead) is NOW:
            assert table.computed < len(tokens)
            self.tables.append(table)

    @precondition(lambda self: self.tables)
    @rule(data=st.data(), count=st.integers(1, 4), token=st.integers(0, 1), right=st.integers(0, 2))
    def step(self, data, count, token, right):
        table = data.draw(st.sampled_from(self.tables))
        if not table.grow():
            return
        end = min(table.computed + count, len(table.tokens))
        guesses = table.stretch(self.lookahead) if end == len(table.tokens) else 0
        self.copy()
        inputs = table.tokens + [0] * guesses
        for position in range(table.computed, end + guesses):
            self.slots[table.blocks[position // 2], position % 2] = inputs[: position + 1]
        if end < len(table.tokens):
            table.advance(end)
        else:
            table.append([0] * min(right, guesses) + [token])
            table.trim()

    @precondition(lambda self: self.tables)
    @rule(data=st.data())
    def swap_out(self, data):
        self.tables.remove(table := data.draw(st.sampled_from(self.tables)))
        if table.swap_out():
            self.swapped.append(table)

    @precondition(lambda self: self.swapped)
    @rule(data=st.data())
    def swap_in(self, data):
        kept = (table := data.draw(st.sampled_from(self.swapped))).swapped
        if table.reserve(1, self.lookahead) is NOW:
            assert table.computed >= kept
            self.swapped.remove(table)
            self.tables.append(table)

    @precondition(lambda self: self.tables or self.swapped)
    @rule(data=st.data(), stopped=st.booleans())
    def release(self, data, stopped):
        table = data.draw(st.sampled_from(self.tables + self.swapped))
        if stopped:
            table.seal_tail()
        table.release()
        (self.tables if table in self.tables else self.swapped).remove(table)

    @invariant()
    def blocks_add_up(self):
        assert self.pool.held == len({block for table in self.tables for block in table.blocks})
        on_host = {
            (table.root, *table.tokens[: min(end, table.swapped)])
            for table in self.swapped
            for end in range(2, table.swapped + 2, 2)
        }
        assert self.pool.host.held == len(on_host)

    @invariant()
    def every_computed_slot_holds_its_own_prefix(self):
        self.copy()
        for table in self.tables:
            for position in range(table.computed):
                slot = self.slots[table.blocks[position // 2], position % 2]
                assert slot == table.tokens[: position + 1]


TestTables = Tables.TestCase
TestTables.settings = settings(derandomize=True, deadline=None, max_examples=200, database=None)
