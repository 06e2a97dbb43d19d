"""Rewriting a client's JSON Schema into one that llguidance can enforce.

A rewrite keeps a schema's meaning or narrows it a little. What can't be rewritten, and what is
malformed, stays as it is, so that llguidance refuses it by name.
"""

from kvferry.gateway.parsers.schema.closing import closed
from kvferry.gateway.parsers.schema.simplify import simplified
from kvferry.gateway.parsers.schema.types import Schema

__all__ = ["Schema", "closed", "simplified"]
