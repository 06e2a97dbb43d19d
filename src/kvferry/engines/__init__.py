"""Engines turn a batch of chunks into tokens. Nothing outside this package knows which one runs."""
