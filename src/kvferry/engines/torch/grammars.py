"""Which tokens a grammar allows next. A matcher's state is only a cache of the output so far."""

import logging
import math
from functools import partial

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from kvferry.engines.plan import Plan
from kvferry.engines.step_engine import Chunk, CompileGrammar
from kvferry.protocol.errors import RefusalError

log = logging.getLogger(__name__)

_REPLAY_TOKENS = 16
"""Earlier output is replayed this many tokens at a time, since llguidance holds the GIL."""


def grammar_compiler(plan: Plan) -> CompileGrammar | None:
    try:
        return partial(GrammarMatcher, plan.grammar_tokenizer())
    except (OSError, ValueError) as error:
        log.info("JSON and forced tool calls are off, as llguidance lacks a tokenizer: %s", error)
        return None


class GrammarMatcher:
    def __init__(self, tokenizer: LLTokenizer, grammar: str, output: list[int]) -> None:
        """A grammar that can't be used says so when it first constrains."""
        self._matcher = LLMatcher(tokenizer, grammar, log_level=0)
        self._taken = 0
        while self._taken < len(output):
            self._take(output[self._taken : self._taken + _REPLAY_TOKENS])
        self._matcher.compute_bitmask()  # The first builds much of the lexer.

    def allowed(self, chunk: Chunk, vocab_size: int) -> list[np.ndarray]:
        """A mask of the tokens for each of the chunk's samples, as far as its draft is allowed."""
        self._take(chunk.tokens[chunk.prompt_tokens + self._taken :])
        matcher, stops = self._matcher, list(chunk.sampling.stop_token_ids)
        masks = [_mask(matcher, stops, vocab_size)]
        for guess in chunk.draft:
            if not masks[-1][guess]:
                break  # It can't be sampled, so the rows that follow it are of no use.
            matcher = matcher.deep_copy()
            matcher.consume_token(guess)
            masks.append(_mask(matcher, stops, vocab_size))
        return masks

    def _take(self, tokens: list[int]) -> None:
        self._matcher.consume_tokens(tokens)
        self._taken += len(tokens)


def constrain(logits: Tensor, allowed: dict[int, np.ndarray]) -> None:
    """Applies the masks of some rows, all at once."""
    if allowed:
        rows = list(allowed)
        masks = torch.from_numpy(np.stack(list(allowed.values()))).to(logits.device)
        logits[rows] = logits[rows].where(masks, -math.inf)


def _mask(matcher: LLMatcher, stops: list[int], vocab_size: int) -> np.ndarray:
    bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
    if matcher.is_error():
        # The lines after the first quote the grammar and the output.
        raise RefusalError(f"Its grammar can't go on: {matcher.get_error().splitlines()[0]}")
    allowed = np.unpackbits(bits, count=vocab_size, bitorder="little").view(bool)
    if matcher.is_accepting():  # A model may have several ways to end its turn.
        allowed[stops] = True
    return allowed
