"""The torch engine: each step is one forward pass over a mixed batch."""

from contextlib import nullcontext
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from kvferry.engines.step_engine import Chunk, CompileGrammar, SamplerInput, StepOutput, Swap
from kvferry.engines.torch.devices import bind_thread
from kvferry.engines.torch.exchange import ExpertExchange
from kvferry.engines.torch.experts import step_along
from kvferry.engines.torch.grammars import GrammarMatcher, constrain
from kvferry.engines.torch.layers.batch import PagedBatch
from kvferry.engines.torch.layers.layout import CacheLayout
from kvferry.engines.torch.lora import LoraLayers, LoraWeights
from kvferry.engines.torch.memory import KvMemory
from kvferry.engines.torch.sampling import logprobs, scores
from kvferry.protocol.errors import RefusalError
from kvferry.protocol.types import Capacity, Logprobs, LoraAdapter


class TorchEngine:
    def __init__(
        self,
        network: Any,
        layout: CacheLayout,
        memory: KvMemory,
        host_memory: KvMemory,
        compile_grammar: CompileGrammar | None,
        capacity: Capacity,
        lockstep: ExpertExchange | None,
    ) -> None:
        self.lockstep = lockstep
        self._network = network
        self._layout = layout
        self.lora_layers = LoraLayers(network)
        self.for_gpu = not memory.is_on_host
        """Whether it attends as is best on a GPU, which works on a CPU too."""
        self.compile_grammar = compile_grammar
        self.memory = memory
        self.host_memory = host_memory
        self.capacity = capacity

    @torch.inference_mode()
    def step(self, batch: list[Chunk]) -> list[StepOutput]:
        bind_thread(self.memory.kv.device)
        if self.lockstep:
            self.lockstep.begin_step(has_work=bool(batch))
        if not batch:
            step_along(self._network)
            return []
        sampled = self._sample(batch, self.logits(batch).float())
        if self.memory.kv.is_cuda:
            # Blocks get their hashes when the step returns, and may be read at once.
            torch.cuda.current_stream(self.memory.kv.device).synchronize()
        return sampled

    @torch.inference_mode()
    def logits(self, batch: list[Chunk]) -> Tensor:
        """Compute the batch's KV, and a row of logits for each sample."""
        paged = PagedBatch(batch, self.memory.kv, self._layout, self.for_gpu)
        has_adapters = any(chunk.adapter for chunk in batch)
        with self.lora_layers.applying(paged.chunks, batch) if has_adapters else nullcontext():
            output = self._network(
                input_ids=paged.tokens[None],
                position_ids=paged.positions[None],
                logits_to_keep=paged.sampling_rows,
                use_cache=False,
                paged_batch=paged,
            )
        logits: Tensor = output.logits[0]
        return logits

    def load_adapter(self, adapter: LoraAdapter) -> LoraWeights:
        return self.lora_layers.load(adapter)

    def swap(self, swaps: list[Swap]) -> None:
        self.memory.swap(self.host_memory, swaps)

    def _sample(self, batch: list[Chunk], logits: Tensor) -> list[StepOutput]:
        by_chunk = [chunk.sampler_inputs() for chunk in batch]
        samples = [sample for some in by_chunk for sample in some]
        firsts = list(accumulate(map(len, by_chunk), initial=0))
        asking = [row for row, sample in enumerate(samples) if sample.sampling.logprobs is not None]
        distribution = logits[asking].log_softmax(1)  # the model's own, before any sampling field
        errors = _apply_grammars(logits, batch, firsts)
        tokens = scores(logits, samples).argmax(1).tolist()
        found = _logprobs_by_row(distribution, asking, tokens, samples)

        sampled = []
        for chunk, error, first, end in zip(batch, errors, firsts, firsts[1:], strict=False):
            new = [] if error else chunk.accepted(tokens[first:end])
            own = [found[row] for row in range(first, first + len(new)) if row in found]
            sampled.append(StepOutput(new, own or None, error))
        return sampled


def _apply_grammars(logits: Tensor, batch: list[Chunk], firsts: list[int]) -> list[str | None]:
    """Returns why each sequence can't go on, if it can't."""
    errors: list[str | None] = [None] * len(batch)
    allowed = {}
    for index, chunk in enumerate(batch):
        if chunk.samples and chunk.sampling.grammar:
            assert isinstance(chunk.grammar_state, GrammarMatcher)
            try:
                masks = chunk.grammar_state.allowed(chunk, logits.shape[1])
                allowed.update(dict(enumerate(masks, firsts[index])))
            except RefusalError as error:
                errors[index] = str(error)
    constrain(logits, allowed)
    return errors


def _logprobs_by_row(
    distribution: Tensor, rows: list[int], tokens: list[int], samples: list[SamplerInput]
) -> dict[int, Logprobs]:
    if not rows:
        return {}
    counts = [samples[row].sampling.logprobs or 0 for row in rows]
    found = logprobs(distribution, [tokens[row] for row in rows], counts)
    return dict(zip(rows, found, strict=True))
