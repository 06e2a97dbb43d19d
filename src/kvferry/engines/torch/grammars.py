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

    def constrain(self, logits: Tensor, chunk: Chunk) -> None:
        """Masks what the grammar doesn't allow, in a row for each of the chunk's samples."""
        self._take(chunk.tokens[chunk.prompt_tokens + self._taken :])
        matcher, stops = self._matcher, list(chunk.sampling.stop_token_ids)
        allowed = self._bar(logits[0], matcher, stops)
        for row, guess in enumerate(chunk.draft, 1):
            if not allowed[guess]:
                return  # It can't be sampled, so the rows that follow it are of no use.
            matcher = matcher.deep_copy()
            matcher.consume_token(guess)
            allowed = self._bar(logits[row], matcher, stops)

    def _take(self, tokens: list[int]) -> None:
        self._matcher.consume_tokens(tokens)
        self._taken += len(tokens)

    def _bar(self, logits: Tensor, matcher: LLMatcher, stops: list[int]) -> Tensor:
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            # The lines after the first quote the grammar and the output.
            raise RefusalError(f"Its grammar can't go on: {matcher.get_error().splitlines()[0]}")
        allowed = torch.from_numpy(np.unpackbits(bits, count=len(logits), bitorder="little"))
        if matcher.is_accepting():  # A model may have several ways to end its turn.
            allowed[stops] = 1
        logits.masked_fill_((allowed == 0).to(logits.device), -math.inf)
        return allowed
