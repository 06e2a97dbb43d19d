"""One upstream server."""

import asyncio
import logging
import math
import re
from collections.abc import Callable
from contextlib import suppress

from kvferry.engines.http import Http, as_object
from kvferry.engines.plan import Plan
from kvferry.engines.remote.dialects import BY_KIND, KIND_BY_OWNER, Event, Json, OpenAi
from kvferry.engines.remote.speller import Speller
from kvferry.engines.remote.stream import read_stream
from kvferry.protocol.errors import BusyError, EngineError, RefusalError, UsageError
from kvferry.protocol.keys import Key, blocks_for
from kvferry.protocol.streams import Began, Blocks, Gauge, Job, Preloaded, Produced, Tell
from kvferry.protocol.terms import Capacity, Sampling

log = logging.getLogger(__name__)

_BLOCK_SIZE = 16
_DEFAULT_SEQUENCES = 256
_DEFAULT_POOL_TOKENS = 1 << 20
_REDIAL_S = 0.5
_GREETING_S = 60.0
_METRICS_S = 1.0
_TRIAL_S = 1.0
_SAMPLE = "A ferry, 1914 tonnes, sails to Zürich."


class RemoteEngine:
    def __init__(self, plan: Plan, url: str) -> None:
        assert plan.vocabulary
        self._plan = plan
        self._url = url
        self._speller = Speller(plan.vocabulary.file)
        self._dialect = BY_KIND.get(plan.settings.upstream_kind, OpenAi)
        self._model: str | None = None
        self._has_metrics = False
        self._is_suspect = False

    async def open(self, folder: str) -> Capacity:
        key = self._plan.settings.upstream_api_key
        self._http = Http(
            "The upstream", self._url, key and self._dialect.authorization.format(key)
        )
        said = None
        while True:
            try:
                async with asyncio.timeout(_GREETING_S):
                    return await self._greet()
            except RefusalError as error:
                raise UsageError(
                    f"{self._url} refuses a trial request. Check the URL, --upstream-api-key, "
                    f"--upstream-model and --upstream-kind. {error}"
                ) from None
            except (EngineError, TimeoutError) as error:
                if said != (said := str(error) or "It doesn't answer."):
                    log.warning("Warning: Waiting for %s. %s", self._url, said)
            await asyncio.sleep(_REDIAL_S)

    async def probe(self) -> Gauge:
        if self._is_suspect:  # Whose fault was that: the request's, or the server's?
            self._is_suspect = False
            with suppress(BusyError, TimeoutError):
                async with asyncio.timeout(_TRIAL_S):
                    await self._try_out()
        with suppress(BusyError):
            await self._models()  # Not /health or /metrics, which on some servers wait for a step.
        return (await self._gauge() if self._has_metrics else None) or Gauge()

    async def generate(self, job: Job, tell: Tell) -> None:
        try:
            await self._stream(job, tell)
        except EngineError:
            self._is_suspect = True
            raise

    async def lend(self, keys: list[Key]) -> list[memoryview]:
        return []

    async def preload(
        self, root: Key, tokens: list[int], fetch: Callable[[list[Key]], Blocks]
    ) -> Preloaded:
        return Preloaded(0, 0)

    async def _stream(self, job: Job, tell: Tell) -> None:
        def take(event: Event) -> None:
            if (tokens := event.tokens) is None:
                tokens = self._speller.continuation(event.text)
            if not all(0 <= token < self._plan.vocab_size for token in tokens):
                raise EngineError("The upstream sent a token that this model doesn't have.")
            tell(Produced(tokens, event.finish, event.logprobs))

        dialect = self._dialect(job)
        takes_ids = "token_ids" in dialect.abilities
        body = dialect.body(job.tokens if takes_ids else self._speller.prompt(job.tokens))
        if self._model and dialect.path == OpenAi.path:
            body["model"] = self._model
        await read_stream(self._http, dialect, body, take, when_sent=lambda: tell(Began()))

    async def _try_out(self) -> None:
        # A tokenizer may know tokens that its model doesn't, and vLLM dies of those.
        tokens = [min(token, self._plan.vocab_size - 1) for token in self._speller.tokens(_SAMPLE)]
        trial = Job(b"trial", tokens, len(tokens), Sampling(max_tokens=1, temperature=0))
        await self._stream(trial, lambda _: None)

    async def _models(self) -> list[Json]:
        with suppress(RefusalError):  # Not every server has the route.
            listed = as_object(await self._http.text("/v1/models")).get("data")
            return listed if isinstance(listed, list) else []
        return []

    async def _greet(self) -> Capacity:
        settings = self._plan.settings
        card = self._choose_card(await self._models())
        self._model = card.get("id", settings.upstream_model)
        kind: str = settings.upstream_kind
        if kind == "auto":
            kind = KIND_BY_OWNER.get(str(card.get("owned_by")), "openai")
        self._dialect = BY_KIND[kind]
        await self._check_tokenizer()
        await self._try_out()
        self._has_metrics = await self._gauge() is not None

        limits = await self._dialect.limits(self._http, card)
        pool_tokens = limits.pool_tokens or max(_DEFAULT_POOL_TOKENS, limits.length or 0)
        load = "its metrics" if self._has_metrics else "our own count"
        log.info("Its kind is %s, and its load is from %s", kind, load)
        return Capacity(
            blocks=settings.kv_blocks or blocks_for(pool_tokens, _BLOCK_SIZE),
            block_size=_BLOCK_SIZE,
            block_bytes=0,
            max_sequences=settings.max_num_seqs or limits.sequences or _DEFAULT_SEQUENCES,
            max_step_tokens=0,
            max_length=limits.length,
            abilities=self._dialect.abilities,
        )

    def _choose_card(self, listed: list[Json]) -> Json:
        cards = {
            str(card["id"]): card for card in listed if isinstance(card, dict) and "id" in card
        }
        chosen = self._plan.settings.upstream_model
        if (name := chosen or self._plan.model.name) in cards:
            return cards[name]
        if not cards or (len(cards) == 1 and not chosen):
            return next(iter(cards.values()), {})
        raise UsageError(
            f"{self._url} doesn't serve {name}. It has {', '.join(cards)}: "
            "name one with --upstream-model."
        )

    async def _check_tokenizer(self) -> None:
        """With another tokenizer, the ids that we send would be nonsense to it."""
        if "token_ids" not in self._dialect.abilities:
            return
        ask = {"prompt": _SAMPLE, "content": _SAMPLE, "add_special_tokens": False}
        reply = as_object(await self._http.optional("/tokenize", ask | {"model": self._model}))
        theirs, ours = reply.get("tokens"), self._speller.tokens(_SAMPLE)[1:]  # but for a space
        if isinstance(theirs, list) and theirs[-len(ours) :] != ours:
            raise UsageError(
                f"{self._url} has another tokenizer than {self._plan.model.name}. "
                "MODEL must be the model that the upstreams serve."
            )

    async def _gauge(self) -> Gauge | None:
        dialect = self._dialect
        if not dialect.request_metrics:
            return None
        page = await self._http.optional("/metrics", wait_s=_METRICS_S)
        requests = [value for name in dialect.request_metrics for value in _samples(page, name)]
        usage = _samples(page, dialect.usage_metric) if dialect.usage_metric else []
        return Gauge(max(usage, default=0.0), round(sum(requests))) if requests else None


def _samples(page: str, name: str) -> list[float]:
    """A Prometheus page is long, and only a few of its lines are wanted twice a second."""
    found = re.findall(rf"^{name}(?:\{{.*\}})? +(\d[\d.]*(?:e[-+]?\d+)?)\b", page, re.MULTILINE)
    return [value for value in map(float, found) if math.isfinite(value)]
