"""An upstream that generates text, and the trials that show what it supports."""

import logging
from contextlib import aclosing, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvferry.engines.plan import DeviceAssignment, Plan
from kvferry.engines.remote import identity
from kvferry.engines.remote.constrained import ConstrainedJob
from kvferry.engines.remote.dialects import Json
from kvferry.engines.remote.engine import SAMPLE, RemoteEngine
from kvferry.engines.remote.salts import SaltGuard
from kvferry.engines.remote.upstream import TRIAL_ROOT, Upstream
from kvferry.engines.stream_engine import Job, OnJobEvent
from kvferry.protocol.block_hashes import BlockHash
from kvferry.protocol.errors import EngineError, RefusalError
from kvferry.protocol.types import Ability, SamplingParams

if TYPE_CHECKING:
    from llguidance import LLTokenizer

log = logging.getLogger(__name__)

_REPETITIVE = "one two three " * 3 + "one"
_TRIAL_TOKENS = 6
_REPEATS = 8
_TEMPLATE_FILES = ("chat_template.jinja", "tokenizer_config.json")


class RemoteGenerationEngine(RemoteEngine):
    def __init__(self, plan: Plan, assignment: DeviceAssignment, unsalted: BlockHash) -> None:
        super().__init__(plan, assignment)
        self._unsalted = unsalted
        self._grammar_tokenizer = cache(self._load_grammar_tokenizer)

    async def _learn(self, kind: str) -> frozenset[Ability]:
        http, dialect, model = self._http, self._dialect, self._model
        shares_cache = self._plan.settings.upstream_shares_cache
        guard = SaltGuard if shares_cache else identity.SALT_GUARDS.get(kind, SaltGuard)
        salts = guard(http, model, self._unsalted)
        self._upstream = Upstream(http, dialect, model, self._codec, self._plan.vocab_size, salts)
        await self._first_trial(may_give_usage=kind in ("vllm", "openai"))
        if kind == "openai":
            self._upstream.unsupported_params = await self._find_unsupported_params()
        if dialect.may_drop_special_tokens and await self._drops_special_tokens():
            log.info("It leaves special tokens out of its text")
            self._upstream.drops_special_tokens = True
        return dialect.abilities

    async def _try_request(self) -> None:
        await self._try_text()

    async def _run(self, job: Job, on_event: OnJobEvent) -> None:
        form = job.sampling.json_form
        try:
            if form:
                await ConstrainedJob(
                    self._upstream, job, form, on_event, self._grammar_tokenizer
                ).run()
                return
            async with aclosing(self._upstream.stream(job, on_event)) as stream:
                async for produced in stream:
                    on_event(produced)
        except EngineError as error:
            if form and "json schema" in str(error).lower():  # Ollama gives a 500 for a bad one.
                raise RefusalError(str(error)) from None
            raise

    def _load_grammar_tokenizer(self) -> "LLTokenizer":
        try:
            return self._plan.grammar_tokenizer()
        except (OSError, ValueError) as error:
            why = f"Its upstream was lost, and the rest of its JSON can't be checked ({error})."
            raise RefusalError(why) from None

    async def _try_text(self, text: str = SAMPLE, max_tokens: int = 1, **params: Any) -> list[int]:
        return await self._try_tokens(self._trial_tokens(text), max_tokens, **params)

    async def _try_tokens(self, tokens: list[int], max_tokens: int, **params: Any) -> list[int]:
        params.setdefault("temperature", 0)
        sampling = SamplingParams(max_tokens, **params)
        stream = self._upstream.stream(
            Job(TRIAL_ROOT, tokens, len(tokens), sampling), lambda _: None
        )
        return [token async for produced in stream for token in produced.tokens]

    async def _first_trial(self, *, may_give_usage: bool) -> None:
        if may_give_usage:
            self._upstream.gives_usage = True
            with suppress(RefusalError):  # A strict server refuses the field.
                await self._try_text()
                return
            self._upstream.gives_usage = False
        await self._try_text()

    async def _find_unsupported_params(self) -> Json:
        """Tries those that OpenAI lacks, since many servers accept them and ignore them."""
        greedy, unsupported = await self._try_text(_REPETITIVE, _TRIAL_TOKENS), {}
        for name, params, keeps_greedy_text in (
            ("top_k", {"top_k": 1, "temperature": 2}, True),
            ("min_p", {"min_p": 1, "temperature": 2}, True),
            ("repetition_penalty", {"repetition_penalty": 2}, False),
        ):
            with suppress(RefusalError):
                tokens = await self._try_text(_REPETITIVE, _TRIAL_TOKENS, **params)
                if (tokens == greedy) == keeps_greedy_text:
                    continue
            unsupported[name] = self._plan.model.generation_config.get(name)
        return unsupported

    async def _drops_special_tokens(self) -> bool:
        """Asks the server to keep them, and prompts the model to repeat one."""
        if not (marker := self._usual_special_token()):
            return False
        self._upstream.asks_for_special_tokens = True
        prompt = self._codec.markup(f" one{marker} two" * _REPEATS + " one")
        try:
            text = self._codec.text(await self._try_tokens(prompt, 2))
        except RefusalError:
            self._upstream.asks_for_special_tokens = False
            return marker not in self._codec.text(await self._try_tokens(prompt, 2))
        return not text or text.lstrip().startswith("two")

    def _usual_special_token(self) -> str | None:
        """The special token that the chat template uses most, of those that end no answer."""
        assert self._plan.vocabulary
        vocabulary, codec = self._plan.vocabulary, self._codec
        files = (Path(vocabulary.folder, name) for name in _TEMPLATE_FILES)
        template = "".join(file.read_text("utf-8") for file in files if file.exists())
        ends = self._plan.model.generation_config.get("eos_token_id")
        barred = {vocabulary.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
        usable = (id for id in sorted(codec.special - barred) if id < self._plan.vocab_size)
        return max((codec.text([id]) for id in usable), key=template.count, default=None)
