import subprocess
import sys

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from kvferry.blocks.pool import BlockPool
from kvferry.blocks.table import BlockTable
from kvferry.protocol.keys import KeyChain, root_key

ROOT = root_key("model")


def computed(pool, tokens):
    table = BlockTable(pool, ROOT, tokens)
    assert table.reserve()
    table.advance(len(tokens))
    return table


def test_a_key_is_the_same_in_another_process():
    code = "from kvferry.protocol.keys import *; print(block_key(root_key('model'), [1, 2]).hex())"
    theirs = subprocess.check_output([sys.executable, "-c", code], text=True).strip()
    assert theirs == KeyChain(ROOT, [1, 2], 2).full(0).hex()


def test_a_key_depends_on_the_model_the_salt_and_every_token_before():
    def key(root, tokens):
        return KeyChain(root, tokens, 2).ending_at(len(tokens))

    keys = [
        key(root, [1, 2, 3, 4]) for root in (ROOT, root_key("other"), root_key("model", "salt"))
    ]
    keys += [key(ROOT, tokens) for tokens in ([0, 2, 3, 4], [1, 2, 3], [1, 2, 3, 0], [3, 4])]
    assert len(set(keys)) == len(keys)


def test_eviction_takes_a_sequences_tail_before_its_head():
    pool = BlockPool(4, 2)
    computed(pool, [1, 2, 3, 4, 5, 6]).release()
    computed(pool, [9, 9, 9]).release()
    again = BlockTable(pool, ROOT, [1, 2, 3, 4, 5, 6, 7])
    assert again.reserve()
    assert again.computed == 4


def test_a_block_that_two_sequences_computed_is_stored_once():
    pool = BlockPool(8, 2)
    twins = [BlockTable(pool, ROOT, [1, 2, 3, 4]) for _ in range(2)]
    assert all(table.reserve() for table in twins)
    for table in twins:
        table.advance(4)
    assert pool.held == 2


class Tables(RuleBasedStateMachine):
    """Writes each token's prefix into its slot, as an engine writes its KV."""

    def __init__(self):
        super().__init__()
        self.pool = BlockPool(8, 2)
        self.tables = []
        self.slots = {}

    @rule(tokens=st.lists(st.integers(0, 1), min_size=1, max_size=9))
    def admit(self, tokens):
        table = BlockTable(self.pool, ROOT, tokens)
        if table.reserve():
            assert table.computed < len(tokens)
            self.tables.append(table)

    @precondition(lambda self: self.tables)
    @rule(data=st.data(), count=st.integers(1, 4), token=st.integers(0, 1))
    def step(self, data, count, token):
        table = data.draw(st.sampled_from(self.tables))
        if table.grow():
            end = min(table.computed + count, len(table.tokens))
            for position in range(table.computed, end):
                self.slots[table.blocks[position // 2], position % 2] = table.tokens[: position + 1]
            table.advance(end)
            if end == len(table.tokens):
                table.tokens.append(token)

    @precondition(lambda self: self.tables)
    @rule(data=st.data(), stopped=st.booleans())
    def release(self, data, stopped):
        table = data.draw(st.sampled_from(self.tables))
        if stopped:
            table.seal_tail()
        table.release()
        self.tables.remove(table)

    @invariant()
    def blocks_add_up(self):
        assert self.pool.held == len({block for table in self.tables for block in table.blocks})

    @invariant()
    def every_computed_slot_holds_its_own_prefix(self):
        for table in self.tables:
            for position in range(table.computed):
                slot = self.slots[table.blocks[position // 2], position % 2]
                assert slot == table.tokens[: position + 1]


TestTables = Tables.TestCase
TestTables.settings = settings(derandomize=True, deadline=None, max_examples=100, database=None)
