"""Rows from CSV or JSON Lines, as tools and spreadsheets really save them."""

import csv
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvferry.config.files import read_text
from kvferry.protocol.errors import UsageError

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 20
_SNIFFED_CHARACTERS = 4096

csv.field_size_limit(2**31 - 1)  # A column that we ignore may hold a whole prompt.


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    cells: dict[str, Any]
    """Keyed by `column_name`. Empty cells are left out."""


def column_name(header: str) -> str:
    return re.sub(r"[\W_]+", "", header.lower())


def read_rows(path: Path, is_header: Callable[[set[str]], bool]) -> Iterator[Row]:
    """Yields nothing if no line near the top of a CSV file `is_header`."""
    text = read_text(path, lenient=True)
    if re.match(r"\s*\[\s*\{", text):
        yield from (_object_row(path, n, item) for n, item in enumerate(_json(path, 1, text), 1))
        return
    lines, sniffer = text.split("\n"), csv.Sniffer()
    sniffer.preferred = []  # So the most frequent mark wins, not a comma in one column's name.
    for index, line in enumerate(lines[:_HEADER_WITHIN_LINES]):
        if line.lstrip().startswith("{"):
            yield from _json_rows(path, lines, index)
            return
        with suppress(csv.Error):  # A title line has no delimiter.
            delimiter = sniffer.sniff(line[:_SNIFFED_CHARACTERS], _DELIMITERS).delimiter
            names = [column_name(cell) for cell in next(_reader([line], delimiter))]
            if is_header(set(names)):
                yield from _csv_rows(path, lines, index + 1, names, delimiter)
                return


def _reader(lines: list[str], delimiter: str, *, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _csv_rows(
    path: Path, lines: list[str], start: int, names: list[str], delimiter: str
) -> Iterator[Row]:
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise UsageError(f"{path}, line {start}: the column {twice} appears twice.")
    for line, cells in _cells(path, lines, start, delimiter):
        if not any(cells) or (cells[0].startswith("#") and len(cells) < len(names)):
            continue
        if any(cells[len(names) :]):
            raise UsageError(
                f"{path}, line {line} has {len(cells)} values for {len(names)} columns. "
                f"A value that holds a {delimiter!r} needs quotes."
            )
        if column_name(cells[0]) != names[0] or not names[0]:  # Joined files repeat their header.
            yield Row(line, {name: cell for name, cell in zip(names, cells, strict=False) if cell})


def _cells(
    path: Path, lines: list[str], start: int, delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    # Unless it is strict, a quote that is never closed swallows the rest of the file.
    reader, line = _reader([f"{text}\n" for text in lines[start:]], delimiter, strict=True), start
    try:
        for cells in reader:
            yield line + 1, [cell.strip() for cell in cells]
            line = start + reader.line_num
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {line + 1} has a stray or unclosed quote: {error}."
        ) from None


def _json_rows(path: Path, lines: list[str], start: int) -> Iterator[Row]:
    for number, line in enumerate(lines[start:], start + 1):
        if (line := line.strip().lstrip("\ufeff")) and not line.startswith("#"):
            yield _object_row(path, number, _json(path, number, line))


def _json(path: Path, line: int, text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        where = f"{path}, line {line + error.lineno - 1}"
        raise UsageError(f"{where} isn't valid JSON: {error.msg}.") from None


def _object_row(path: Path, line: int, item: Any) -> Row:
    if not isinstance(item, dict):
        raise UsageError(f"{path}, line {line} isn't a JSON object.")
    return Row(
        line, {column_name(key): value for key, value in item.items() if value not in (None, "")}
    )
