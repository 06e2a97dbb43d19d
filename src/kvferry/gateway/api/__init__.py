"""The routes. `chat`, `completions` and `llumnix` are adapters, and `serving` runs them."""
