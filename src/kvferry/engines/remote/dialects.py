"""What each kind of server takes and gives, where they differ from OpenAI's completions."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from kvferry.engines.http import Http, as_object
from kvferry.protocol.errors import RefusalError
from kvferry.protocol.streams import Job
from kvferry.protocol.terms import EVERY_ABILITY, Ability, Finish, Logprobs

Json = dict[str, Any]

_VLLM_STOP_TOKENS = 120
"""Its V2 runner dies of more than 128, and it may add some of its own."""


@dataclass(frozen=True)
class Event:
    tokens: list[int] | None
    """None if the server gave only their text."""
    text: str
    finish: Finish | None
    logprobs: list[Logprobs] | None = None


@dataclass(frozen=True)
class Limits:
    """Each is None unless the server says."""

    length: int | None = None
    pool_tokens: int | None = None
    sequences: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) is not int or value < 1:
                object.__setattr__(self, name, None)


class OpenAi:
    """An object of any of these classes reads one stream."""

    path = "/v1/completions"
    authorization = "Bearer {}"
    abilities = frozenset[Ability]({"min_p", "presence_penalty", "frequency_penalty", "logit_bias"})
    usage_metric: str | None = None
    request_metrics: tuple[str, ...] = ()

    def __init__(self, job: Job) -> None:
        self.job = job
        self.sampling = job.sampling
        self.max_tokens = job.sampling.max_tokens - job.output_tokens
        self.min_tokens = max(0, job.sampling.unstoppable_tokens - job.output_tokens)
        # The same seed would start the same random numbers again.
        self.seed = (job.sampling.seed + job.output_tokens) % (2**31 - 1)
        self._count = 0

    @classmethod
    async def limits(cls, http: Http, card: Json) -> Limits:
        return Limits(card.get("max_model_len"))

    def body(self, prompt: str | list[int]) -> Json:
        # A strict server refuses what OpenAI doesn't have, so that goes only if it is in use.
        unused = {"top_k": 0, "min_p": 0, "repetition_penalty": 1}
        knobs = {k: v for k, v in self._knobs().items() if v != unused.get(k)}
        return {"prompt": prompt, "max_tokens": self.max_tokens, "seed": self.seed} | knobs

    def read(self, event: Json) -> Event:
        choice: Json = next(iter(event.get("choices") or []), {})
        tokens = choice.get("token_ids") if "token_ids" in self.abilities else None
        return Event(tokens, choice.get("text") or "", _finish(choice.get("finish_reason")))

    def _knobs(self) -> Json:
        names = ("temperature", "top_p", "min_p", "repetition_penalty")
        knobs = {name: getattr(self.sampling, name) for name in names}
        optional = {
            "presence_penalty": self.sampling.presence_penalty,
            "frequency_penalty": self.sampling.frequency_penalty,
            "logit_bias": {str(token): amount for token, amount in self.sampling.logit_bias},
        }
        knobs |= {name: value for name, value in optional.items() if value}
        if not self.sampling.top_p:  # Many servers refuse it, and it means the best token alone.
            return knobs | {"top_p": 1.0, "top_k": 1}
        return knobs | {"top_k": max(0, self.sampling.top_k)}


class BladeLlm(OpenAi):
    authorization = "{}"
    abilities = frozenset[Ability]({"ignore_eos"})

    def body(self, prompt: str | list[int]) -> Json:
        stops = sorted(self.sampling.stop_token_ids)
        return super().body(prompt) | {"stop_tokens": stops, "ignore_eos": self.sampling.ignore_eos}


class Vllm(OpenAi):
    # No server can take up a grammar halfway, so an answer under one couldn't be resumed.
    abilities = EVERY_ABILITY - {"kv", "same_draws", "grammar"}
    usage_metric = "vllm:kv_cache_usage_perc"
    request_metrics = ("vllm:num_requests_running", "vllm:num_requests_waiting")

    @classmethod
    async def limits(cls, http: Http, card: Json) -> Limits:
        info = re.search(r"^vllm:cache_config_info\{.*", await http.optional("/metrics"), re.M)
        sizes = {k: int(v) for k, v in re.findall(r'(\w+)="(\d+)"', info[0] if info else "")}
        tokens = sizes.get("num_gpu_blocks", 0) * sizes.get("block_size", 0)
        return Limits(card.get("max_model_len"), sizes.get("kv_cache_size_tokens", tokens))

    def body(self, prompt: str | list[int]) -> Json:
        stops = sorted(self.sampling.stop_token_ids)
        if len(stops) > _VLLM_STOP_TOKENS:
            if self.min_tokens:
                why = f"With min_tokens, vLLM takes {_VLLM_STOP_TOKENS} stop_token_ids at most."
                raise RefusalError(why)
            stops = []  # The instance sees the stop token, and ends the job.
        return super().body(prompt) | {
            **self._knobs(),  # all of them, or vLLM would apply the model's defaults
            "min_tokens": self.min_tokens,
            "stop_token_ids": stops,
            "ignore_eos": True,
            "cache_salt": self.job.root.hex(),
            "return_token_ids": True,
            "logprobs": self.sampling.logprobs,
            "return_tokens_as_token_ids": True,
        }

    def read(self, event: Json) -> Event:
        plain, count = super().read(event), self.sampling.logprobs
        if count is None or not plain.tokens:
            return plain
        given, found = event["choices"][0]["logprobs"], []
        for index in range(len(plain.tokens)):
            named = given["top_logprobs"][index].items()  # The chosen one is among them.
            top = [(int(name.removeprefix("token_id:")), float(value)) for name, value in named]
            top.sort(key=lambda pair: -pair[1])
            found.append(Logprobs(float(given["token_logprobs"][index]), top[:count]))
        return replace(plain, logprobs=found)


class SgLang(OpenAi):
    path = "/generate"
    abilities = Vllm.abilities - {"logprobs"}
    usage_metric = "sglang:token_usage"
    request_metrics = ("sglang:num_running_reqs", "sglang:num_queue_reqs")

    @classmethod
    async def limits(cls, http: Http, card: Json) -> Limits:
        info = as_object(
            await http.optional("/server_info") or await http.optional("/get_server_info")
        )
        length = card.get("max_model_len")
        return Limits(
            length - 1 if isinstance(length, int) else None,  # A request must stay below it.
            info.get("max_total_num_tokens"),
            info.get("max_running_requests"),
        )

    def body(self, prompt: str | list[int]) -> Json:
        knobs = self._knobs()
        parameters = knobs | {
            "top_k": knobs["top_k"] or -1,
            "max_new_tokens": self.max_tokens,
            "min_new_tokens": self.min_tokens,
            "stop_token_ids": sorted(self.sampling.stop_token_ids),
            "ignore_eos": self.sampling.ignore_eos,
            "sampling_seed": self.seed,
        }
        salt = self.job.root.hex()
        return {"input_ids": prompt, "sampling_params": parameters, "extra_key": salt}

    def read(self, event: Json) -> Event:
        # Depending on a flag of the server's, the ids are the new ones or all so far.
        ids, meta = event["output_ids"], event["meta_info"]
        new, self._count = meta["completion_tokens"] - self._count, meta["completion_tokens"]
        reason = (meta.get("finish_reason") or {}).get("type")
        return Event(ids[len(ids) - new :], "", _finish(reason))


class LlamaCpp(OpenAi):
    path = "/completion"
    abilities = Vllm.abilities - {"min_tokens", "logprobs"}
    request_metrics = ("llamacpp:requests_processing", "llamacpp:requests_deferred")

    @classmethod
    async def limits(cls, http: Http, card: Json) -> Limits:
        props = as_object(await http.optional("/props"))
        length = props.get("default_generation_settings", {}).get("n_ctx")
        slots = props.get("total_slots")
        return Limits(length, length and slots and length * slots, slots)

    def body(self, prompt: str | list[int]) -> Json:
        return self._knobs() | {
            "prompt": prompt,
            "n_predict": self.max_tokens,
            "seed": self.seed,
            "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"],
            "repeat_penalty": self.sampling.repetition_penalty,
            "logit_bias": self.sampling.logit_bias,
            "repeat_last_n": -1,
            "ignore_eos": self.sampling.ignore_eos,
            "return_tokens": True,
        }

    def read(self, event: Json) -> Event:
        if event.get("stop"):
            return Event([], "", "length" if event.get("stop_type") == "limit" else "stop")
        new, self._count = event["tokens_predicted"] - self._count, event["tokens_predicted"]
        # It sends no event for a token that ends mid-character, so that id is lost.
        tokens = event.get("tokens", [])
        return Event(tokens if len(tokens) == new else None, event["content"], None)


BY_KIND: Mapping[str, type[OpenAi]] = {
    "openai": OpenAi,
    "bladellm": BladeLlm,
    "vllm": Vllm,
    "sglang": SgLang,
    "llama.cpp": LlamaCpp,
}
KIND_BY_OWNER = {"vllm": "vllm", "sglang": "sglang", "llamacpp": "llama.cpp"}
"""A model's `owned_by` in `/v1/models` gives these away."""


def _finish(reason: str | None) -> Finish | None:
    """A request that the server aborted has no finish, and so counts as broken off."""
    if not reason or reason in ("abort", "error"):
        return None
    return "length" if reason == "length" else "stop"
