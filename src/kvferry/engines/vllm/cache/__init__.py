"""How vLLM's cache is named, tracked and copied. Nothing here imports vLLM."""
