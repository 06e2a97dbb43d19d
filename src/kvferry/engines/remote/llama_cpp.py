"""llama.cpp's own route."""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from kvferry.engines.http import Http, as_object
from kvferry.engines.remote.dialects import Json, Limits, OpenAi, StreamEvent, Vllm
from kvferry.engines.remote.salts import Reuse, SaltGuard
from kvferry.engines.stream_engine import Job
from kvferry.protocol.types import Logprobs

_LEAST_KNOWN_SHARE = 0.125
"""If a slot has under a tenth of a prompt, llama.cpp looks for more in the cache of all slots."""


class LlamaCpp(OpenAi):
    path = "/completion"
    abilities = Vllm.abilities - {"min_tokens"}
    may_drop_special_tokens = False
    request_metrics = ("llamacpp:requests_processing", "llamacpp:requests_deferred")

    @classmethod
    async def limits(cls, http: Http, card: Json) -> Limits:
        props = as_object(await http.optional("/props"))
        length = props.get("default_generation_settings", {}).get("n_ctx")
        # It doesn't say whether its slots share that context, and an overflow aborts them all.
        return Limits(length, length, props.get("total_slots"))

    def body(self, prompt: str | list[int]) -> Json:
        sampling, params = self.sampling, self._sampling_params()
        body: Json = params | {
            "prompt": prompt,
            "n_predict": self.max_tokens,
            "seed": self.seed,
            "samplers": ["temperature", "top_k", "top_p", "min_p"],
            "logit_bias": list(self._bias().items()),
            "ignore_eos": sampling.ignore_eos,
            "return_tokens": True,
            "return_progress": True,
        }
        penalties = {
            "repeat_penalty": body.pop("repetition_penalty"),
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
        }
        if tuple(penalties.values()) != (1, 0, 0):
            body["samplers"].insert(0, "penalties")
            body |= penalties | {"repeat_last_n": self.job.prompt_tokens + sampling.max_tokens}
        if sampling.logprobs is not None:
            body["n_probs"] = max(1, sampling.logprobs)
        return body if self.schema is None else body | {"json_schema": self.schema}

    def read(self, event: Json) -> StreamEvent:
        if event.get("stop"):
            return StreamEvent([], "", "length" if event.get("stop_type") == "limit" else "stop")
        if progress := event.get("prompt_progress"):
            return StreamEvent([], "", None, cached_tokens=progress["cache"], is_prefill=True)
        new, self._count = event["tokens_predicted"] - self._count, event["tokens_predicted"]
        logprobs = [
            Logprobs(
                float(one["logprob"]),
                [(int(top["id"]), float(top["logprob"])) for top in one["top_logprobs"]],
            )
            for one in event.get("completion_probabilities", ())
        ]
        # It sends no event for a token that ends mid-character, so that id is lost.
        tokens = event.get("tokens", [])
        return StreamEvent(tokens if len(tokens) == new else None, event["content"], None, logprobs)

    def _bias(self) -> dict[int, float]:
        """llama.cpp's penalties count the prompt too. For frequency, a bias can give that back."""
        sampling, bias = self.sampling, dict(self.sampling.logit_bias)
        # The bias comes first, so the repetition penalty divides it.
        if each := sampling.frequency_penalty * sampling.repetition_penalty:
            for token, count in Counter(self.job.tokens[: self.job.prompt_tokens]).items():
                bias[token] = bias.get(token, 0) + count * each
        return bias


class LlamaCppSalts(SaltGuard):
    """llama.cpp would reuse the longest prefix that anyone has sent.

    So a first request cuts a slot back to the prefix that this salt has itself sent before, and
    the real one names that slot. Nothing here depends on what other salts sent, which would show.
    """

    _has_had_salts = False

    @asynccontextmanager
    async def guarding(self, job: Job) -> AsyncIterator[Reuse]:
        self._has_had_salts |= job.root != self._unsalted
        yield await self._prepare_slot(job) if self._has_had_salts else Reuse()

    async def _prepare_slot(self, job: Job) -> Reuse:
        known = job.tokens[: job.known_tokens]
        # A job is repeated if another request came between the two.
        if not job.is_repeat and len(known) >= _LEAST_KNOWN_SHARE * len(job.tokens):
            body = {"prompt": known, "n_predict": 1, "response_fields": ["id_slot"]}
            if "id_slot" in (reply := as_object(await self._http.text(LlamaCpp.path, body))):
                return Reuse({"id_slot": reply["id_slot"]}, len(known))
        return Reuse({"cache_prompt": False}, 0)
