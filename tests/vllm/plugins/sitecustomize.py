"""Has vLLM fork its engine's process. A spawned one imports everything again, which is a third
of a start."""

import os
import sys

if os.environ.get("FORKING_VLLM") and any(arg.endswith("bin/vllm") for arg in sys.orig_argv[:2]):
    import multiprocessing

    os.environ["OMP_NUM_THREADS"] = "1"  # OpenMP's threads don't survive a fork.
    _fork = multiprocessing.get_context("fork")
    multiprocessing.get_context = lambda method=None: _fork
