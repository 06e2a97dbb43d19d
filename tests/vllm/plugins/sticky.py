"""A scheduler for vLLM whose steps can be slowed, or stuck halfway."""

import os
import time
from pathlib import Path

from vllm.v1.core.sched.scheduler import Scheduler


class Sticky(Scheduler):
    def update_from_output(self, *args):
        flag = Path(os.environ["STICKY_FOLDER"], str(os.getpgrp()))
        time.sleep(float(os.environ["STICKY_STEP_S"]))
        while flag.exists():
            flag.with_suffix(".stuck").touch()
            time.sleep(0.01)
        return super().update_from_output(*args)
