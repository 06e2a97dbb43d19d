"""The vllm engine. `connector`, `sampler` and what they import run inside vLLM, as plug-ins."""
