"""Sampling by Gumbel-max, with noise that is a function of the seed, the position and the token.

There is no generator to carry from one attempt to the next. And where a rounding error in the
logits would shift every later interval of an inverse CDF, here it matters only at a near-tie.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from kvferry.engines.step_engine import SamplerInput
from kvferry.protocol.types import Logprobs, SamplingParams

_LEAST_LOGPROB = -9999.0
"""JSON has no minus infinity."""
_USUAL_NUCLEUS = 256
"""Finding this many of the best tokens is much faster than sorting them all."""
_NOISY_ROWS = {"cpu": 4, "cuda": 256}
"""Noise is added to this many rows at a time. On a CPU, they then stay in its cache."""

# SplitMix64's constants (Steele, Lea and Flood, 2014).
_GOLDEN, _MIX_1, _MIX_2 = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def scores(logits: Tensor, samples: list[SamplerInput]) -> Tensor:
    """In each row, the token with the highest score is the sample. Overwrites `logits`."""
    _adjust(logits, samples)
    noisy = [index for index, sample in enumerate(samples) if sample.sampling.temperature]
    size = _NOISY_ROWS[logits.device.type]
    for start in range(0, len(noisy), size):
        rows = noisy[start : start + size]
        logits[rows] = _perturbed(logits[rows], [samples[row] for row in rows])
    return logits


def logprobs(distribution: Tensor, tokens: list[int], counts: list[int]) -> list[Logprobs]:
    """From rows of log-probabilities: that of each row's token, and of its `count` best."""
    distribution = distribution.nan_to_num(nan=_LEAST_LOGPROB).clamp_(min=_LEAST_LOGPROB)
    chosen = distribution[range(len(tokens)), tokens].tolist()
    values, ids = (t.tolist() for t in distribution.topk(min(max(counts), distribution.shape[1])))
    return [
        Logprobs(chosen[row], list(zip(ids[row][:count], values[row], strict=False)))
        for row, count in enumerate(counts)
    ]


def _adjust(logits: Tensor, samples: list[SamplerInput]) -> None:
    """Applies the bias, the penalties and `min_tokens`, in vLLM's order, to all rows at once."""
    biases, repeated, counted, barred = _Cells(), _Cells(), _Cells(), _Cells()
    for row, sample in enumerate(samples):
        sampling = sample.sampling
        biases.add(row, dict(sampling.logit_bias))
        if sampling.repetition_penalty != 1:
            repeated.add(row, dict.fromkeys(sample.tokens, sampling.repetition_penalty))
        if sampling.presence_penalty or sampling.frequency_penalty:
            once, each = sampling.presence_penalty, sampling.frequency_penalty
            counted.add(
                row, {token: once + each * n for token, n in Counter(sample.output).items()}
            )
        barred.add(row, dict.fromkeys(sample.barred_tokens, -math.inf))
    biases.apply(logits, torch.add)
    repeated.apply(logits, lambda old, penalty: torch.where(old > 0, old / penalty, old * penalty))
    counted.apply(logits, torch.sub)
    barred.apply(logits, lambda _, lowest: lowest)


class _Cells:
    """A number for each of some tokens in some rows."""

    def __init__(self) -> None:
        self._rows: list[int] = []
        self._tokens: list[int] = []
        self._numbers: list[float] = []

    def add(self, row: int, numbers: dict[int, float]) -> None:
        self._rows += [row] * len(numbers)
        self._tokens += numbers
        self._numbers += numbers.values()

    def apply(self, logits: Tensor, change: Callable[[Tensor, Tensor], Tensor]) -> None:
        if self._rows:
            rows, tokens = torch.tensor([self._rows, self._tokens], device=logits.device)
            logits[rows, tokens] = change(logits[rows, tokens], logits.new_tensor(self._numbers))


def _perturbed(logits: Tensor, samples: list[SamplerInput]) -> Tensor:
    samplings = [sample.sampling for sample in samples]
    logits -= logits.amax(1, keepdim=True)
    logits /= _column(logits, (s.temperature for s in samplings))
    floors = _column(logits, (math.log(s.min_p) if s.min_p else -math.inf for s in samplings))
    if any(s.top_k > 0 or s.top_p < 1 for s in samplings):
        floors = floors.maximum(_nucleus_floors(logits, samplings, _USUAL_NUCLEUS))
    logits.masked_fill_(logits < floors, -math.inf)
    return logits.add_(_gumbel(samples, logits.shape[1], logits.device))


def _nucleus_floors(logits: Tensor, samplings: list[SamplingParams], width: int) -> Tensor:
    """In each row, the lowest logit that `top_k` and then `top_p` keep. Its best logit is 0."""
    size = logits.shape[1]
    top_k = _column(logits, (s.top_k if 0 < s.top_k < size else math.inf for s in samplings))
    top_p = _column(logits, (s.top_p for s in samplings))
    width = min(size, max([width, *(s.top_k for s in samplings if s.top_k < size)]))
    best = logits.topk(width).values
    is_kept = torch.arange(width, device=logits.device) < top_k
    mass = (best.exp() * is_kept).cumsum(1)
    total = torch.where(top_k < size, mass[:, -1:], logits.exp().sum(1, keepdim=True))
    short_of_it = torch.where(top_p < 1, (mass < top_p * total).sum(1, keepdim=True), size)
    last = short_of_it.minimum(top_k - 1).long()
    if width < size and ((last >= width) & (top_p < 1)).any():
        return _nucleus_floors(logits, samplings, 16 * width)
    return torch.where(last < width, best.gather(1, last.clamp(max=width - 1)), -math.inf)


def _column(like: Tensor, values: Iterable[float]) -> Tensor:
    return like.new_tensor(list(values))[:, None]


def _gumbel(samples: list[SamplerInput], size: int, device: torch.device) -> Tensor:
    # Not torch's generator, which ignores a seed's upper 32 bits and differs between devices.
    seeds = torch.tensor([_signed(sample.sampling.seed) for sample in samples])
    starts = _mix(_mix(seeds) + torch.tensor([len(sample.tokens) for sample in samples])).to(device)
    bits = _mix(starts[:, None] + torch.arange(size, device=device) * _signed(_GOLDEN))
    # Small values of it make the winners, and they are where a float is finest.
    uniform = (bits.bitwise_and_(2**62 - 1) + 1).float().mul_(2**-62).clamp_(max=1 - 2**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _mix(bits: Tensor) -> Tensor:
    for shift, factor in ((30, _MIX_1), (27, _MIX_2), (31, 1)):
        bits ^= (bits >> shift).bitwise_and_(2 ** (64 - shift) - 1)
        bits *= _signed(factor)
    return bits


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63
