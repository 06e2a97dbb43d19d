"""From a body to a request: tokens and sampling settings that no engine can choke on."""

import secrets
from typing import Any

import msgspec

from kvferry.engines.plan import Plan
from kvferry.gateway.bodies import Body, ChatBody, ChatMessage, Knobs, TextBody
from kvferry.gateway.errors import ApiError
from kvferry.ledger.records import Request
from kvferry.protocol.bounds import PositiveInt
from kvferry.protocol.errors import UsageError
from kvferry.protocol.messages import Sampling
from kvferry.tokenizer.tokenizer import ChatTemplateError, Tokenizer

_GREEDY_BELOW = 1e-5
_SLICE_CHARACTERS = 1 << 17
_TEXT_MAX_TOKENS = 16
"""OpenAI's default for a text completion."""


class _GenerationConfig(Knobs, kw_only=True):
    eos_token_id: int | list[int]
    max_new_tokens: PositiveInt | None = None
    do_sample: bool = True


class Intake:
    def __init__(self, plan: Plan, tokenizer: Tokenizer, served_name: str) -> None:
        self.served_name = served_name
        self.max_model_len = plan.max_model_len
        self.tokenizer = tokenizer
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
        self._max_tokens = config.max_new_tokens or plan.default_max_tokens
        self._defaults = _given(config)
        if not config.do_sample:
            self._defaults["temperature"] = 0.0

    def check_model(self, name: str | None) -> None:
        if name and name != self.served_name:
            message = f"The model {name!r} isn't served here. This server has {self.served_name!r}."
            raise ApiError(404, message, param="model", code="model_not_found")

    def request(self, id: str, body: TextBody | ChatBody, pool_tokens: int) -> Request:
        """`pool_tokens` is what the smallest instance holds."""
        self.check_model(body.model)
        is_chat = isinstance(body, ChatBody)
        param = "messages" if is_chat else "prompt"
        prompt = self._chat_prompt(body) if isinstance(body, ChatBody) else self._text_prompt(body)
        if not prompt:
            raise ApiError(400, "The prompt is empty.", param=param)
        self._check_tokens(prompt, param)
        self._check_tokens(body.stop_token_ids, "stop_token_ids")

        asked = body.max_completion_tokens or body.max_tokens
        room = self._room(len(prompt), asked, pool_tokens, param)
        default = self._max_tokens if is_chat else max(_TEXT_MAX_TOKENS, body.min_tokens)
        max_tokens = min(asked or default or room, room)
        if body.min_tokens > max_tokens:
            message = (
                f"min_tokens is {body.min_tokens}, but the answer ends at {max_tokens} tokens."
            )
            raise ApiError(400, message, param="min_tokens")
        return Request(id, prompt, self._sampling(body, max_tokens), body.priority, body.cache_salt)

    def _sampling(self, body: Body, max_tokens: int) -> Sampling:
        knobs = self._defaults | _given(body)
        if knobs.get("temperature", 1) < _GREEDY_BELOW:
            knobs["temperature"] = 0.0
        return Sampling(
            max_tokens=max_tokens,
            seed=secrets.randbits(64) if body.seed is None else body.seed % 2**64,
            min_tokens=body.min_tokens,
            stop_token_ids=frozenset(body.stop_token_ids).union(
                () if body.ignore_eos else self._eos
            ),
            ignore_eos=body.ignore_eos,
            **knobs,
        )

    def _room(self, prompt: int, asked: int | None, pool_tokens: int, param: str) -> int:
        if prompt + (asked or 1) > self.max_model_len:
            wanted = (
                f", and max_tokens asks for {asked} more" if asked else ", leaving none to answer"
            )
            message = (
                f"This model's maximum context length is {self.max_model_len} tokens. "
                f"The prompt has {prompt}{wanted}."
            )
        elif prompt >= pool_tokens:
            message = (
                f"The prompt has {prompt} tokens, and can never fit: this server's maximum context "
                f"length is {pool_tokens} tokens, which is what an instance holds (--kv-blocks)."
            )
        else:
            return min(self.max_model_len, pool_tokens) - prompt
        raise ApiError(400, message, param=param, code="context_length_exceeded")

    def _check_tokens(self, tokens: list[int], param: str) -> None:
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < self._vocab_size:
                message = f"{param} has the token id {token}, outside 0 to {self._vocab_size - 1}."
                raise ApiError(400, message, param=param)

    def _text_prompt(self, body: TextBody) -> list[int]:
        prompt: Any = body.prompt
        if isinstance(prompt, list) and not all(isinstance(item, int) for item in prompt):
            if len(prompt) > 1:
                message = "A list of several prompts isn't supported. Send a request for each."
                raise ApiError(400, message, param="prompt", code="unsupported_parameter")
            prompt = prompt[0]
        if isinstance(prompt, str):
            return self._encode(prompt, body, "prompt")
        return list(prompt)

    def _chat_prompt(self, body: ChatBody) -> list[int]:
        try:
            text = self.tokenizer.render_chat(
                [_plain(message) for message in body.messages],
                add_generation_prompt=body.add_generation_prompt
                and not body.continue_final_message,
                continue_final_message=body.continue_final_message,
            )
        except ChatTemplateError as error:
            raise ApiError(400, str(error), param="messages") from None
        return self._encode(text, body, "messages")

    def _encode(self, text: str, body: TextBody | ChatBody, param: str) -> list[int]:
        """Tokenizing takes 300 bytes a character, so a huge text is first sized up in slices."""
        if len(text) > _SLICE_CHARACTERS:
            counted = 0
            for start in range(0, len(text), _SLICE_CHARACTERS):
                part = text[start : start + _SLICE_CHARACTERS]
                counted += len(self.tokenizer.encode(part, special_tokens=False))
                if counted > 2 * self.max_model_len:  # far more than the cuts could have added
                    message = (
                        f"This model's maximum context length is {self.max_model_len} tokens. "
                        "The prompt has more than twice that."
                    )
                    raise ApiError(400, message, param=param, code="context_length_exceeded")
        return self.tokenizer.encode(text, special_tokens=body.add_special_tokens)


def _given(knobs: Knobs) -> dict[str, Any]:
    values = {name: getattr(knobs, name) for name in Knobs.__struct_fields__}
    return {name: value for name, value in values.items() if value is not None}


def _plain(message: ChatMessage) -> dict[str, str]:
    """A message as chat templates expect it."""
    if message.tool_calls or message.role in ("tool", "function"):
        raise ApiError(400, "Tool calls and their results aren't supported.", param="messages")
    content = message.content
    if content is None and message.role != "assistant":
        raise ApiError(400, f"A {message.role} message needs content.", param="messages")
    if isinstance(content, list):
        for part in content:
            if part.type != "text" or part.text is None:
                why = f"Content parts must be text with a `text` field; one is {part.type!r}."
                raise ApiError(400, why, param="messages")
        content = "\n".join(part.text or "" for part in content)
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": content or ""} | (
        {"name": message.name} if message.name else {}
    )
