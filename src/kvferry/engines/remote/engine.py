"""The remote engine: one upstream, a server that someone else runs."""

import asyncio
import logging
from contextlib import AsyncExitStack, aclosing, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvferry.engines.http import Http, as_object, metric_samples
from kvferry.engines.plan import DeviceAssignment, Plan
from kvferry.engines.remote import identity
from kvferry.engines.remote.constrained import ConstrainedJob
from kvferry.engines.remote.dialects import Json, OpenAi
from kvferry.engines.remote.salts import SaltGuard
from kvferry.engines.remote.text_codec import TextCodec
from kvferry.engines.remote.upstream import TRIAL_ROOT, Upstream
from kvferry.engines.stream_engine import (
    BlockSource,
    EngineStats,
    Job,
    OnJobEvent,
    Prefix,
    Preloaded,
)
from kvferry.protocol.block_hashes import BlockHash, blocks_for
from kvferry.protocol.errors import BusyError, EngineError, RefusalError, UsageError
from kvferry.protocol.types import Ability, Capacity, SamplingParams

if TYPE_CHECKING:
    from llguidance import LLTokenizer

log = logging.getLogger(__name__)

_BLOCK_SIZE = 16
_DEFAULT_SEQUENCES = 256
_DEFAULT_POOL_TOKENS = 1 << 20
_REDIAL_S = 0.5
_DISCOVERY_S = 60.0
_METRICS_S = 1.0
_TRIAL_S = 1.0
_SAMPLE = "A ferry, 1914 tonnes, sails to Zürich."
_REPETITIVE = "one two three " * 3 + "one"
_TRIAL_TOKENS = 6
_REPEATS = 8
_TEMPLATE_FILES = ("chat_template.jinja", "tokenizer_config.json")


class RemoteEngine:
    def __init__(self, plan: Plan, assignment: DeviceAssignment, unsalted: BlockHash) -> None:
        assert plan.vocabulary
        assert assignment.upstream
        self._plan = plan
        self._url = assignment.upstream
        self._peers = assignment.peers
        self._unsalted = unsalted
        self._codec = TextCodec(plan.vocabulary.file)
        self._grammar_tokenizer = cache(self._load_grammar_tokenizer)
        self._has_metrics = False
        self._is_suspect = False
        self._cleanup = AsyncExitStack()

    async def close(self) -> None:
        await self._cleanup.aclose()

    async def open(self, folder: str) -> Capacity:
        settings = self._plan.settings
        scheme = identity.DIALECTS.get(settings.upstream_kind, OpenAi).authorization
        self._authorization = settings.upstream_api_key and scheme.format(settings.upstream_api_key)
        self._http = Http("The upstream", self._url, self._authorization)
        self._cleanup.push_async_callback(self._http.close)
        last_error = None
        while True:
            try:
                async with asyncio.timeout(_DISCOVERY_S):
                    return await self._discover()
            except RefusalError as error:
                raise UsageError(
                    f"{self._url} refuses a trial request. Check the URL, --upstream-api-key, "
                    f"--upstream-model and --upstream-kind. {error}"
                ) from None
            except (EngineError, TimeoutError) as error:
                if last_error != (last_error := str(error) or "It doesn't answer."):
                    log.warning("Waiting for %s. %s", self._url, last_error)
            await asyncio.sleep(_REDIAL_S)

    async def probe(self) -> EngineStats:
        if self._is_suspect:  # Whose fault was that: the request's, or the server's?
            self._is_suspect = False
            with suppress(BusyError, TimeoutError):
                async with asyncio.timeout(_TRIAL_S):
                    await self._try_text()
        with suppress(BusyError):  # Not /health or /metrics, which on some servers wait for a step.
            await identity.list_models(self._http)
        return (await self._stats() if self._has_metrics else None) or EngineStats()

    async def generate(self, job: Job, on_event: OnJobEvent) -> None:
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
            self._is_suspect = True
            if form and "json schema" in str(error).lower():  # Ollama gives a 500 for a bad one.
                raise RefusalError(str(error)) from None
            raise

    async def pin_blocks(self, hashes: list[BlockHash]) -> list[memoryview]:
        return []

    def seal_tail(self, job: Job, tokens: int) -> None:
        pass

    def runs_to_store(self, hashes: list[BlockHash]) -> list[list[BlockHash]]:
        return []

    async def preload(self, prefix: Prefix, source: BlockSource) -> Preloaded:
        return Preloaded(0, 0)

    def _load_grammar_tokenizer(self) -> "LLTokenizer":
        try:
            return self._plan.grammar_tokenizer()
        except (OSError, ValueError) as error:
            why = f"Its upstream was lost, and the rest of its JSON can't be checked ({error})."
            raise RefusalError(why) from None

    async def _try_text(self, text: str = _SAMPLE, max_tokens: int = 1, **params: Any) -> list[int]:
        # A tokenizer may know tokens that its model doesn't, and vLLM dies of those.
        tokens = [min(token, self._plan.vocab_size - 1) for token in self._codec.tokens(text)]
        return await self._try_tokens(tokens, max_tokens, **params)

    async def _try_tokens(self, tokens: list[int], max_tokens: int, **params: Any) -> list[int]:
        params.setdefault("temperature", 0)
        sampling = SamplingParams(max_tokens, **params)
        stream = self._upstream.stream(
            Job(TRIAL_ROOT, tokens, len(tokens), sampling), lambda _: None
        )
        return [token async for produced in stream for token in produced.tokens]

    async def _discover(self) -> Capacity:
        settings, http = self._plan.settings, self._http
        card = await self._choose_card()
        kind = await identity.find_kind(http, card, settings.upstream_kind)
        dialect, model = identity.DIALECTS[kind], card.get("id", settings.upstream_model)
        guard = (
            SaltGuard
            if settings.upstream_shares_cache
            else identity.SALT_GUARDS.get(kind, SaltGuard)
        )
        salts = guard(http, model, self._unsalted)
        self._upstream = Upstream(http, dialect, model, self._codec, self._plan.vocab_size, salts)
        await self._check_tokenizer()
        await self._first_trial(may_give_usage=kind in ("vllm", "openai"))
        if kind == "openai":
            self._upstream.unsupported_params = await self._find_unsupported_params()
        if dialect.may_drop_special_tokens and await self._drops_special_tokens():
            log.info("It leaves special tokens out of its text")
            self._upstream.drops_special_tokens = True
        self._has_metrics = await self._stats() is not None

        limits = await dialect.limits(http, card)
        pool_tokens = limits.pool_tokens or max(_DEFAULT_POOL_TOKENS, limits.length or 0)
        load = "its metrics" if self._has_metrics else "our own count"
        log.info("Its kind is %s, and its load is from %s", kind, load)
        waived: set[Ability] = {"cache_salt"} if settings.upstream_shares_cache else set()
        return Capacity(
            blocks=settings.kv_blocks or blocks_for(pool_tokens, _BLOCK_SIZE),
            block_size=_BLOCK_SIZE,
            block_bytes=0,
            max_sequences=settings.max_num_seqs or limits.sequences or _DEFAULT_SEQUENCES,
            max_step_tokens=0,
            max_length=limits.length,
            abilities=dialect.abilities | waived,
        )

    async def _choose_card(self) -> Json:
        chosen, model = self._plan.settings.upstream_model, self._plan.model.name
        cards = await identity.list_models(self._http)
        card = identity.choose_card(self._url, cards, chosen or model, takes_any=not chosen)
        if card and not chosen:
            own = str(card["id"])
            await identity.check_against_peers(
                self._url, own, model, self._peers, self._authorization
            )
        return card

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

    async def _check_tokenizer(self) -> None:
        """With another tokenizer, the ids that we send would be nonsense to it."""
        if not self._upstream.takes_ids:
            return
        body: Json = {"prompt": _SAMPLE, "content": _SAMPLE, "add_special_tokens": False}
        body["model"] = self._upstream.model
        reply = as_object(await self._http.optional("/tokenize", body))
        theirs, ours = reply.get("tokens"), self._codec.tokens(_SAMPLE)[1:]  # but for a space
        if isinstance(theirs, list) and theirs[-len(ours) :] != ours:
            raise UsageError(
                f"{self._url} has another tokenizer than {self._plan.model.name}. "
                "MODEL must be the model that the upstreams serve."
            )

    async def _stats(self) -> EngineStats | None:
        dialect = self._upstream.dialect
        if not dialect.request_metrics:
            return None
        page = await self._http.optional("/metrics", wait_s=_METRICS_S)
        requests = [sample.value for sample in metric_samples(page, *dialect.request_metrics)]
        usage = [sample.value for sample in metric_samples(page, *dialect.usage_metrics)]
        return EngineStats(max(usage, default=0.0), round(sum(requests))) if requests else None
