"""The layers that look at earlier tokens, run over a mixed batch and the pool of blocks."""
