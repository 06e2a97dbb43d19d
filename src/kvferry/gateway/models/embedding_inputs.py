"""From the input of an embedding request to the tokens that sentence-transformers would run."""

from collections.abc import Iterator
from typing import Any

from kvferry.engines.plan import Plan
from kvferry.gateway.generation_request import EmbeddingRequest
from kvferry.gateway.http.errors import ApiError, PromptTooLongError
from kvferry.models.mid_text import cut_between_words
from kvferry.models.segments import Segment
from kvferry.models.settings import ModelSettings
from kvferry.models.tokenizer import Tokenizer

_MOST_INPUTS = 2048
"""OpenAI's limit."""


class EmbeddingInputs:
    def __init__(self, plan: Plan, tokenizer: Tokenizer, settings: ModelSettings) -> None:
        assert plan.pooling
        self._pooling = plan.pooling
        self._tokenizer = tokenizer
        config = plan.model.config
        self._listed_sizes = config.get("matryoshka_dimensions") or ()
        self._is_matryoshka = settings.matryoshka or config.get("is_matryoshka")
        if self._pooling.do_lower_case:
            tokenizer.use_lower_case()

    def prompts(self, request: EmbeddingRequest, limit: int) -> Iterator[list[int]]:
        """Each has at most `limit` tokens."""
        if request.dimensions:
            self._check_dimensions(request.dimensions)
        self._check_normalization(request)
        kept = limit if request.truncate_prompt_tokens == -1 else request.truncate_prompt_tokens
        special = self._tokenizer.tokens_around(special_tokens=request.add_special_tokens)
        for index, one in enumerate(_inputs(request.prompt)):
            is_text = isinstance(one, str)
            before, after = special if is_text else ([], [])
            tokens = self._encode(one, limit) if is_text else one
            if kept is not None:
                tokens = tokens[: _room(kept, len(before) + len(after))]
            if (count := len(before) + len(tokens) + len(after)) > limit:
                why = (
                    f". Input {index} has at least {count}. Shorten it, or send "
                    "truncate_prompt_tokens: -1 to have it cut."
                )
                raise PromptTooLongError(count, limit, why, "input")
            if not count:
                raise ApiError(400, f"Input {index} is empty.", param="input")
            yield [*before, *tokens, *after]

    def _encode(self, text: str, limit: int) -> list[int]:
        """Of a huge text, only enough to pass the limit."""
        tokens: list[int] = []
        for index, piece in enumerate(cut_between_words(self._pooling.prompt + text)):
            tokens += self._tokenizer.encode_segment(Segment(piece, index > 0, False))
            if len(tokens) > limit:
                break
        return tokens

    def _check_normalization(self, request: EmbeddingRequest) -> None:
        is_shortened = (request.dimensions or self._pooling.size) < self._pooling.size
        is_normalized = self._pooling.is_normalized or is_shortened
        given = {"use_activation": request.use_activation, "normalize": request.normalize}
        for name, wanted in given.items():
            if wanted not in (None, is_normalized):
                are = "are always" if is_normalized else "are never"
                message = f"These embeddings {are} scaled to unit length. Leave {name} out."
                raise ApiError(400, message, param=name, code="unsupported_parameter")

    def _check_dimensions(self, wanted: int) -> None:
        if wanted == (size := self._pooling.size):
            return
        if wanted > size:
            why = f"this model's embeddings have only {size}."
        elif self._is_matryoshka or wanted in self._listed_sizes:
            return
        elif self._listed_sizes:
            why = f"this model's matryoshka_dimensions are {self._listed_sizes}."
        else:
            why = (
                f"this model's embeddings have {size}. Leave it out. If the model was trained to "
                "be cut shorter, serve it with --matryoshka."
            )
        raise ApiError(400, f"dimensions is {wanted}, but {why}", param="dimensions")


def _inputs(given: Any) -> list[Any]:
    if isinstance(given, str) or all(isinstance(item, int) for item in given):
        return [given]
    if len(given) > _MOST_INPUTS:
        message = f"input has over {_MOST_INPUTS} items. Send several requests."
    elif any(isinstance(item, int) for item in given):
        message = "input mixes token ids with inputs. Put each input's ids in a list."
    else:
        return list(given)
    raise ApiError(400, message, param="input")


def _room(kept: int, special_tokens: int) -> int:
    if kept <= special_tokens:
        message = f"truncate_prompt_tokens must be -1, or at least {special_tokens + 1}."
        raise ApiError(400, message, param="truncate_prompt_tokens")
    return kept - special_tokens
