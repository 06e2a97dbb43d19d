"""Embedding models on the torch and sim engines. Their requests take one step, and hold no KV."""
