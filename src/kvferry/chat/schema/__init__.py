"""Rewriting a client's JSON Schema into one that llguidance can enforce.

A rewrite keeps a schema's meaning or narrows it a little. What can't be rewritten, and what is
malformed, stays as it is, so that llguidance refuses it by name.
"""

from kvferry.chat.schema.closing import closed
from kvferry.chat.schema.simplify import simplified
from kvferry.chat.schema.types import Schema

__all__ = ["Schema", "closed", "simplified"]
