"""Which blocks are in use, and what they hold. Blocks are integers; their bytes are elsewhere."""
