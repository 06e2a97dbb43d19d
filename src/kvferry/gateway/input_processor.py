"""From a `GenerationRequest` to what engines run: prompt tokens and checked sampling settings."""

import json
import secrets
from array import array
from collections.abc import Sequence
from typing import Any, cast

import msgspec
import numpy
from msgspec.structs import replace

from kvferry.config.bounds import PositiveInt
from kvferry.engines.plan import Plan
from kvferry.gateway.chat.deadline import OverdueError, deadline
from kvferry.gateway.chat.processor import (
    ChatProcessor,
    Constraint,
    ParserFactory,
    ProcessedChat,
    text_constraint,
)
from kvferry.gateway.chat.schema_check import SchemaCheck
from kvferry.gateway.generation_request import (
    ChatRequest,
    EmbeddingRequest,
    GenerationRequest,
    SamplingFields,
    TextRequest,
    fields_of,
)
from kvferry.gateway.http.errors import ApiError, PromptTooLongError
from kvferry.gateway.models.embedding_inputs import EmbeddingInputs
from kvferry.gateway.state.attempts import Request
from kvferry.models.mid_text import cut_between_words
from kvferry.models.settings import ModelSettings
from kvferry.models.token_cache import TokenCache
from kvferry.models.tokenizer import Tokenizer
from kvferry.protocol.errors import UsageError
from kvferry.protocol.types import SamplingParams

_GREEDY_BELOW = 1e-5
_MOST_CHOICES = 1024
_SEED_STRIDE = 0x9E3779B97F4A7C15
"""The stride is large, so that the choices of one seed are not those of the next."""
_SLICE_CHARACTERS = 1 << 17
_MOST_UNRUN_TOKENS = 1 << 21
"""It bounds the memory and the time that counting or listing a prompt's tokens may take."""
_RENDER_S = 10
_TEXT_MAX_TOKENS = 16
"""OpenAI's default for a text completion."""
_ONE_STEP = SamplingParams(max_tokens=1)


class _GenerationConfig(SamplingFields, kw_only=True):
    eos_token_id: int | list[int]
    max_new_tokens: PositiveInt | None = None
    do_sample: bool = True


class InputProcessor:
    def __init__(
        self,
        plan: Plan,
        tokenizer: Tokenizer,
        settings: ModelSettings,
        token_cache_bytes: int = 0,
    ) -> None:
        self.is_embedding = bool(plan.pooling)
        self._embedding_inputs = plan.pooling and EmbeddingInputs(plan, tokenizer, settings)
        self.max_model_len = plan.max_model_len
        self.tokenizer = tokenizer
        self._token_cache = TokenCache(tokenizer, token_cache_bytes)
        self._vocab_size = plan.vocab_size
        model = plan.model
        try:
            fallback = {"eos_token_id": model.config.get("eos_token_id", [])}
            config = msgspec.convert(fallback | model.generation_config, _GenerationConfig)
        except msgspec.ValidationError as error:
            raise UsageError(f"The generation_config of {model.name}: {error}.") from None
        ids = config.eos_token_id
        eos = tokenizer.eos_token_ids.union([ids] if isinstance(ids, int) else ids)
        self._eos = frozenset(token for token in eos if 0 <= token < plan.vocab_size)
        self._chat_processor = ChatProcessor(tokenizer, settings, self._eos)
        self._max_tokens = config.max_new_tokens or plan.default_max_tokens
        self._defaults = _given(config)
        if not config.do_sample:
            self._defaults["temperature"] = 0.0

    def requests(
        self,
        id: str,
        request: TextRequest | ChatRequest,
        pool_tokens: int,
        schema_check: SchemaCheck,
        api_key: str | None = None,
    ) -> tuple[list[Request], ParserFactory]:
        """Make a request for each choice, prompt by prompt.

        `pool_tokens` is how many tokens the smallest instance holds.
        """
        salt = _salt(request, api_key)
        if isinstance(request, EmbeddingRequest):
            return self._embeddings(id, request, pool_tokens, schema_check, salt), ParserFactory()
        if isinstance(request, ChatRequest):
            chat = self._render(request, schema_check)
            prompts = [self._encode(chat.prompt.pieces, request, "messages", schema_check, salt)]
            parsers, constraint = chat.parsers, chat.constraint
        else:
            prompts, parsers = self._text_prompts(request, schema_check, salt), ParserFactory()
            constraint = text_constraint(request, schema_check)
        common = self._sampling(request, constraint)
        requests: list[Request] = []
        for prompt in prompts:
            max_tokens = self._max_tokens_for(prompt, request, pool_tokens)
            for choice in range(request.n):
                seed = (common.seed + choice * _SEED_STRIDE) % 2**64
                sampling = replace(common, max_tokens=max_tokens, seed=seed)
                own_id = f"{id}.{len(requests)}" if requests else id
                requests.append(Request(own_id, prompt, sampling, request.priority, salt))
        return requests, parsers

    def tokens(
        self, request: TextRequest | ChatRequest, schema_check: SchemaCheck, api_key: str | None
    ) -> Sequence[int]:
        """The tokens of one prompt that won't be run, and so needn't fit the context."""
        if isinstance(request, ChatRequest):
            pieces, param = self._render(request, schema_check).prompt.pieces, "messages"
        elif isinstance(request.prompt, str):
            pieces, param = [request.prompt], "prompt"
        else:
            given = cast(list[int], request.prompt)
            self._check_length(given, "tokens", _MOST_UNRUN_TOKENS)
            self._check_tokens(given, "tokens")
            return given
        salt = _salt(request, api_key)
        return self._encode(pieces, request, param, schema_check, salt, _MOST_UNRUN_TOKENS)

    def _embeddings(
        self,
        id: str,
        request: EmbeddingRequest,
        pool_tokens: int,
        schema_check: SchemaCheck,
        salt: str | None,
    ) -> list[Request]:
        assert self._embedding_inputs
        requests: list[Request] = []
        # The scheduler keeps one token of an engine's own limit for output.
        limit = self.max_model_len if pool_tokens >= self.max_model_len else pool_tokens - 1
        for tokens in self._embedding_inputs.prompts(request, limit):
            check_not_cancelled(schema_check)
            own_id = f"{id}.{len(requests)}" if requests else id
            prompt = self._compact(tokens, "input")
            requests.append(Request(own_id, prompt, _ONE_STEP, request.priority, salt))
        return requests

    def _render(self, request: ChatRequest, schema_check: SchemaCheck) -> ProcessedChat:
        try:
            with deadline(_RENDER_S, lambda: schema_check.is_closed):
                return self._chat_processor.process(request, schema_check)
        except OverdueError:
            message = f"Rendering this chat takes over {_RENDER_S} s. Send fewer messages or tools."
            raise ApiError(400, message, param="messages") from None

    def _max_tokens_for(
        self, prompt: Sequence[int], request: TextRequest | ChatRequest, pool_tokens: int
    ) -> int:
        is_chat = isinstance(request, ChatRequest)
        param = "messages" if is_chat else "prompt"
        if not prompt:
            raise ApiError(400, "The prompt is empty.", param=param)
        limit = request.max_completion_tokens or request.max_tokens
        # Agents ask every model for the same large limit, so a chat's is cut to what fits.
        tokens_left = self._tokens_left(len(prompt), None if is_chat else limit, pool_tokens, param)
        default = self._max_tokens if is_chat else max(_TEXT_MAX_TOKENS, request.min_tokens)
        max_tokens = min(limit or default or tokens_left, tokens_left)
        if request.min_tokens > max_tokens:
            message = (
                f"min_tokens is {request.min_tokens}, but the answer ends at {max_tokens} tokens."
            )
            raise ApiError(400, message, param="min_tokens")
        return max_tokens

    def _sampling(
        self, request: TextRequest | ChatRequest, constraint: Constraint
    ) -> SamplingParams:
        self._check_tokens(request.stop_token_ids, "stop_token_ids")
        fields = self._defaults | _given(request)
        if fields.get("temperature", 1) < _GREEDY_BELOW:
            fields["temperature"] = 0.0
        # Nothing may follow a grammar's end.
        ignore_eos = request.ignore_eos and not constraint.get("grammar")
        return SamplingParams(
            max_tokens=0,
            seed=secrets.randbits(64) if request.seed is None else request.seed % 2**64,
            min_tokens=request.min_tokens,
            stop_token_ids=frozenset(request.stop_token_ids).union(() if ignore_eos else self._eos),
            ignore_eos=ignore_eos,
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            logit_bias=self._logit_bias(request),
            logprobs=request.top_count,
            **constraint,
            **fields,
        )

    def _logit_bias(self, request: GenerationRequest) -> tuple[tuple[int, float], ...]:
        try:
            bias = {int(token): amount for token, amount in request.logit_bias.items()}
        except ValueError:
            message = 'The keys of logit_bias must be token ids, such as "42".'
            raise ApiError(400, message, param="logit_bias") from None
        self._check_tokens(list(bias), "logit_bias")
        return tuple(bias.items())

    def _tokens_left(self, prompt: int, limit: int | None, pool_tokens: int, param: str) -> int:
        if prompt + (limit or 1) > self.max_model_len:
            more = f"and max_tokens asks for {limit} more" if limit else "leaving none to answer"
            why = f". The prompt has {prompt}, {more}."
            raise PromptTooLongError(prompt, self.max_model_len, why, param)
        if prompt >= pool_tokens:
            why = (
                " here, which is what an instance holds (--kv-blocks). "
                f"The prompt has {prompt}, and can never fit."
            )
            raise PromptTooLongError(prompt, pool_tokens, why, param)
        return min(self.max_model_len, pool_tokens) - prompt

    def _check_tokens(self, tokens: list[int], param: str) -> None:
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < self._vocab_size:
                message = f"{param} has the token id {token}, outside 0 to {self._vocab_size - 1}."
                raise ApiError(400, message, param=param)

    def _text_prompts(
        self, request: TextRequest, schema_check: SchemaCheck, salt: str | None
    ) -> list[Sequence[int]]:
        given: Any = request.prompt
        if isinstance(given, str) or all(isinstance(item, int) for item in given):
            given = [given]
        elif any(isinstance(item, int) for item in given):
            message = "prompt mixes token ids with prompts. Put each prompt's ids in a list."
            raise ApiError(400, message, param="prompt")
        if len(given) * request.n > _MOST_CHOICES:
            message = (
                f"{len(given)} prompts with n = {request.n} make more than {_MOST_CHOICES} "
                "choices. Send several requests."
            )
            raise ApiError(400, message, param="prompt")
        return [
            self._encode([one], request, "prompt", schema_check, salt)
            if isinstance(one, str)
            else self._compact(one, "prompt")
            for one in given
        ]

    def _compact(self, tokens: list[int], param: str) -> Sequence[int]:
        """Check the tokens and pack them, since a list takes ten times the memory."""
        self._check_length(tokens, param)
        self._check_tokens(tokens, param)
        return array("I", tokens)

    def _check_length(self, tokens: Sequence[int], param: str, most: int = 0) -> None:
        if (count := len(tokens)) > max(most, self.max_model_len):
            raise PromptTooLongError(count, self.max_model_len, f". The prompt has {count}.", param)

    def _encode(
        self,
        pieces: list[str],
        request: TextRequest | ChatRequest,
        param: str,
        schema_check: SchemaCheck,
        salt: str | None,
        most: int = 0,
    ) -> Sequence[int]:
        """`most` allows more tokens than the context has."""
        is_huge = sum(map(len, pieces)) > _SLICE_CHARACTERS

        def size_up(text: str, counted: int) -> None:
            """Tokenizing takes up to 300 bytes a character, so a huge text is counted in slices."""
            check_not_cancelled(schema_check)
            starts = range(0, len(text), _SLICE_CHARACTERS) if len(text) > _SLICE_CHARACTERS else ()
            for start in starts:
                check_count(counted)
                part = text[start : start + _SLICE_CHARACTERS]
                counted += len(self.tokenizer.encode(part, special_tokens=False))
                check_not_cancelled(schema_check)
            check_count(counted)

        def check_count(counted: int) -> None:
            # That is far more than the cuts could add.
            if is_huge and counted > 2 * max(most, self.max_model_len):
                why = ". The prompt has more than twice that."
                raise PromptTooLongError(counted, self.max_model_len, why, param)

        tokens = self._token_cache.encode(
            [part for piece in pieces for part in cut_between_words(piece)],
            salt,
            special_tokens=request.add_special_tokens,
            before_tokenizing=size_up,
        )
        self._check_length(tokens, param, most)
        self._check_tokens([int(numpy.max(tokens))] if tokens else [], param)
        return tokens


def check_not_cancelled(schema_check: SchemaCheck) -> None:
    if schema_check.is_closed:
        raise ApiError(400, "The client left.")


def _salt(request: GenerationRequest, api_key: str | None) -> str | None:
    return json.dumps([api_key, request.cache_salt]) if api_key else request.cache_salt


def _given(fields: SamplingFields) -> dict[str, Any]:
    values = fields_of(fields, SamplingFields)
    return {name: value for name, value in values.items() if value is not None}
