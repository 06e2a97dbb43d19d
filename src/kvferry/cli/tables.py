"""Tables for the terminal."""

import sys
from collections.abc import Iterable
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

# In a pipe nothing is wrapped or cut, so that ids can be picked out.
console = Console(
    markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 200
)


def table(headers: Iterable[str], rows: Iterable[Iterable[Any]]) -> Table:
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        result.add_column(header, justify="right" if index else "left", overflow="fold")
    for row in rows:
        result.add_row(*("-" if cell is None else str(cell) for cell in row))
    return result


def attempts_table(request: dict[str, Any]) -> Table:
    return table(
        ("instance", "reason", "from token", "reused", "computed", "fetched", "pause"),
        (
            (
                *(a["instance"], a["reason"], a["first_index"], a["reused_tokens"]),
                *(a["computed_tokens"], f"{a['fetched_bytes'] / 1e6:.1f} MB"),
                None if a["pause_ms"] is None else f"{a['pause_ms']:.0f} ms",
            )
            for a in request["attempts"]
        ),
    )
