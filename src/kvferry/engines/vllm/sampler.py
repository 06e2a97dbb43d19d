"""Seeded sampling for vLLM's V1 runner, whose own generator can't be continued elsewhere.

The request is greedy as far as vLLM knows, and the best of our scores is the sample.
"""

from collections.abc import Callable
from typing import Any

import msgspec
from torch import Tensor
from vllm.v1.sample.logits_processor import AdapterLogitsProcessor

from kvferry.engines.step_engine import SamplerInput
from kvferry.engines.torch.sampling import scores
from kvferry.engines.vllm.wire import RequestInfo


class Sampler(AdapterLogitsProcessor):
    def is_argmax_invariant(self) -> bool:
        return False

    def new_req_logits_processor(
        self, params: Any
    ) -> Callable[[list[int], list[int], Tensor], Tensor] | None:
        given = (params.extra_args or {}).get("kv_transfer_params")
        if not given or not (sampling := (info := msgspec.convert(given, RequestInfo)).sampling):
            return None

        def process(context: list[int], output: list[int], logits: Tensor) -> Tensor:
            return scores(
                logits[None], [SamplerInput(context + output, info.prompt_tokens, sampling)]
            )[0]

        return process
