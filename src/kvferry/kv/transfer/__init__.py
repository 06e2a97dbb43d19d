"""Copying KV blocks between instances, with one module for each backend."""
