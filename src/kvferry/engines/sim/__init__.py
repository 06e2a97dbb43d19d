"""The sim engine: made-up tokens, at the pace of a cost profile."""
