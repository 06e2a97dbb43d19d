"""Parsing a model's output into reasoning, text and tool calls, and grammars that constrain it.

Start at `output_parser`. It hands tool calls to `tool_call_parser`, and `families` lists each
model's markup.
"""
