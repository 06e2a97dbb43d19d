"""A scheduler for vLLM whose steps can be slowed, or stuck halfway.

It also writes down the prompt chunks that share a step with another request, and whether a step
has mixed three adapters, or two and the base model.
"""

import os
import time
from pathlib import Path

from vllm.v1.core.sched.scheduler import Scheduler


class Sticky(Scheduler):
    def update_from_output(self, step, *args):
        chunks = step.num_scheduled_tokens.values()
        if len(chunks) > 1 and max(chunks) > 1:
            with Path(os.environ["STICKY_FOLDER"], "shared_chunks").open("a") as file:
                print(max(chunks), file=file)
        requests = filter(None, map(self.requests.get, step.num_scheduled_tokens))
        if len({one.lora_request and one.lora_request.lora_name for one in requests}) > 2:
            Path(os.environ["STICKY_FOLDER"], "mixed_adapters").touch()
        flag = Path(os.environ["STICKY_FOLDER"], str(os.getpgrp()))
        time.sleep(float(os.environ["STICKY_STEP_S"]))
        while flag.exists():
            flag.with_suffix(".stuck").touch()
            time.sleep(0.01)
        return super().update_from_output(step, *args)
