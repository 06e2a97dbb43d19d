"""The torch engine: transformers' own model code, with paged attention."""
