"""The remote engine: servers that someone else runs. A request moves by being recomputed."""
