"""Anthropic's Messages API. `body` and `reply` have its types, and `conversion` makes a chat."""
