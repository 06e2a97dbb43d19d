"""Sampling by Gumbel-max, with noise that is a function of the seed and the position.

There is no generator to carry from one attempt to the next. And where a rounding error in the
logits would shift every later interval of an inverse CDF, here it matters only at a near-tie.
"""

import math

import numpy as np
import torch
from torch import Tensor

from kvferry.protocol.engine import Chunk


def sample(logits: Tensor, chunks: list[Chunk]) -> list[int]:
    best = [scores(row, chunk).argmax() for row, chunk in zip(logits.float(), chunks, strict=True)]
    return torch.stack(best).tolist() if best else []


def scores(logits: Tensor, chunk: Chunk) -> Tensor:
    """The token with the highest score is the sample. Overwrites `logits`."""
    sampling = chunk.sampling
    if (penalty := sampling.repetition_penalty) != 1:
        seen = list(set(chunk.tokens))
        before = logits[seen]
        logits[seen] = torch.where(before > 0, before / penalty, before * penalty)
    if barred := chunk.barred_tokens:
        logits[list(barred)] = -math.inf
    if not sampling.temperature:
        return logits
    logits = (logits - logits.max()) / sampling.temperature
    if 0 < sampling.top_k < len(logits):
        logits[logits < logits.topk(sampling.top_k).values[-1]] = -math.inf
    if sampling.top_p < 1:
        logits[logits < _nucleus_floor(logits, sampling.top_p)] = -math.inf
    if sampling.min_p:
        logits[logits < math.log(sampling.min_p)] = -math.inf
    return logits + _gumbel(sampling.seed, chunk.end, len(logits)).to(logits.device)


def _nucleus_floor(logits: Tensor, top_p: float) -> Tensor:
    """The lowest logit among the fewest tokens whose probabilities add up to `top_p`."""
    ordered = logits[logits > -math.inf].sort(descending=True).values
    if not len(ordered):
        return logits[0]
    short_of_it = int((ordered.softmax(0).cumsum(0) < top_p).sum())
    return ordered[min(short_of_it, len(ordered) - 1)]


def _gumbel(seed: int, position: int, size: int) -> Tensor:
    # Not torch's generator, which ignores a seed's upper 32 bits and differs between devices.
    generator = np.random.Generator(np.random.Philox(key=seed << 64 | position))
    uniform = torch.from_numpy(generator.random(size))
    return uniform.clamp_(min=1e-300).log_().neg_().log_().neg_().float()
