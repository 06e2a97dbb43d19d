"""Which tokens a grammar allows next. A guide's state is only a cache of the output so far."""

import logging
import math
from collections import OrderedDict

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from torch import Tensor

from kvferry.models.model import Vocabulary
from kvferry.protocol.engine import Chunk
from kvferry.protocol.errors import RefusalError

log = logging.getLogger(__name__)


def load_guides(vocabulary: Vocabulary, vocab_size: int, most: int) -> "Guides | None":
    try:
        text, size = vocabulary.file.read_text("utf-8"), max(vocab_size, vocabulary.size)
        return Guides(LLTokenizer(text, size, vocabulary.eos_token_id), most)
    except (OSError, ValueError) as error:
        log.info("JSON and forced tool calls are off, as llguidance lacks a tokenizer: %s", error)
        return None


class Guides:
    def __init__(self, tokenizer: LLTokenizer, most: int) -> None:
        self._tokenizer = tokenizer
        self._most = most
        self._recent = OrderedDict[int, tuple[LLMatcher, str, list[int]]]()

    def constrain(self, logits: Tensor, chunk: Chunk) -> None:
        """Bar what the grammar doesn't allow, in a row for each of the chunk's draws."""
        matcher, stops = self._matcher(chunk), list(chunk.sampling.stop_token_ids)
        allowed = self._bar(logits[0], matcher, stops)
        for row, guess in enumerate(chunk.draft, 1):
            if not allowed[guess]:
                return  # It can't be drawn, so the rows that follow it are of no use.
            matcher = matcher.deep_copy()
            matcher.consume_token(guess)
            allowed = self._bar(logits[row], matcher, stops)

    def _matcher(self, chunk: Chunk) -> LLMatcher:
        grammar, output = str(chunk.sampling.grammar), chunk.tokens[chunk.prompt_tokens :]
        matcher, its_grammar, taken = self._recent.pop(chunk.attempt, (None, "", []))
        if not matcher or its_grammar != grammar or taken != output[: len(taken)]:
            matcher, taken = LLMatcher(self._tokenizer, grammar, log_level=0), []
        matcher.consume_tokens(output[len(taken) :])
        self._recent[chunk.attempt] = matcher, grammar, output
        if len(self._recent) > self._most:
            self._recent.popitem(last=False)
        return matcher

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
