"""Continuous batching: which tokens of which sequences make the next step."""
