"""How a model writes its reasoning and its tool calls, and reading them back. There is no I/O."""
