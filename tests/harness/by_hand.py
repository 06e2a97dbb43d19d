"""Sequences that a test steps through the torch engine itself, without a block manager."""

import random

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kvferry.engines.plan import engine_kind
from kvferry.engines.settings import EngineSettings
from kvferry.engines.step_engine import Chunk
from kvferry.models.model import Vocabulary, find_model
from kvferry.protocol.block_hashes import blocks_for
from kvferry.protocol.types import SamplingParams

GREEDY = SamplingParams(1, temperature=0)


def load_torch_engine(folder, **fields):
    settings = EngineSettings(**{"engine": "torch", "block_size": 4, "device": "cpu"} | fields)
    kind, model = engine_kind(settings), find_model(str(folder))
    plan = kind.plan(model, settings, 1, Vocabulary(model.vocab_size, str(folder)))
    return kind.load(plan, plan.assignments[0])


class ScatteredPool:
    """Hands out an engine's blocks in a random order. They are NaN until they are written."""

    def __init__(self, engine):
        self.capacity = engine.capacity
        self._free = random.Random(0).sample(range(self.capacity.blocks), self.capacity.blocks)
        engine.memory.kv.fill_(torch.nan)

    def take(self, count):
        return [self._free.pop() for _ in range(count)]


class Text:
    def __init__(self, pool, length, seed=0, sampling=GREEDY, adapter=None):
        self.tokens = random.Random(seed).choices(range(3, 200), k=length)
        self._pool, self._sampling, self._adapter = pool, sampling, adapter
        self.blocks = pool.take(blocks_for(length, pool.capacity.block_size))
        self.entries = [{} for _ in pool.capacity.groups]

    def chunk(self, start, end, filled=0):
        """It has only the entries that it may use, and it yields logits."""
        size, groups = self._pool.capacity.block_size, []
        for group, entries in zip(self._pool.capacity.groups, self.entries, strict=True):
            written = [group.key(one, size) for one in group.written(start, end, size)]
            entries |= {key: self._pool.take(group.width) for key in written if key not in entries}
            needed = [group.key(one, size) for one in group.needed(start, size)]
            groups.append({key: entries[key] for key in needed + written})
        parts = {"groups": tuple(groups), "filled": filled, "adapter": self._adapter}
        return Chunk(self.tokens[:end], start, end, self.blocks, 1, self._sampling, **parts)


def assert_mixed_batches_match(engine, stock, adapters=(None,) * 3, **tolerance):
    """Prefills, first tokens and single tokens share steps, well past any window.

    There are three texts. With an adapter for each, `stock` is a list of a model for each.
    """
    pool, models = ScatteredPool(engine), stock if isinstance(stock, list) else [stock] * 3
    texts = [Text(pool, length, n, adapter=adapters[n]) for n, length in enumerate((141, 32, 7))]
    with torch.no_grad():
        theirs = [models[n](torch.tensor([texts[n].tokens])).logits[0].float() for n in range(3)]
    for step in (
        [(0, 0, 90), (1, 0, 13)],
        [(0, 90, 139), (2, 0, 1)],
        [(1, 13, 30), (0, 139, 140), (2, 1, 2)],
        [(2, 2, 7), (1, 30, 31)],
        [(0, 140, 141), (1, 31, 32)],
    ):
        ours = engine.logits([texts[index].chunk(start, end) for index, start, end in step])
        expected = torch.stack([theirs[index][end - 1] for index, _, end in step])
        torch.testing.assert_close(ours.float().cpu(), expected, **tolerance)


class Operators(TorchDispatchMode):
    """Notes the operators that compute something, and the largest tensor that one makes."""

    def __init__(self):
        super().__init__()
        self.names, self.largest = [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            self.names.append(operator.name())
            if isinstance(result, torch.Tensor) and not operator._schema.is_mutable:
                self.largest = max(self.largest, result.numel())
        return result
