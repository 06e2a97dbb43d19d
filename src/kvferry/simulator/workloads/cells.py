"""Numbers and dates in a trace. Each raises `ValueError` with the cause, rather than guess."""

import math
import re
from datetime import UTC, datetime
from typing import Any

from dateutil import parser

_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([,.' \u00a0\u202f_])\d{3}(\1\d{3})*")
_GROUPED_WITH_DECIMALS = re.compile(_GROUPED.pattern + r"(?!\1)[.,]\d+")
_DATE = re.compile(r"\d[:/T-]\d|[A-Za-z]{3}.*\d{4}")
_DAY_AND_MONTH = re.compile(r"(\d{1,2})([/.-])(\d{1,2})\2\d{2,4}(?!\d)")
_WEEK_DATE = re.compile(r"\d{4}-?W\d\d")
_DEFAULT_DATE = datetime(2000, 1, 1)


def number(cell: Any) -> float:
    """Parse a number. A lone comma is the decimal mark."""
    text = str(cell)
    if grouped := _GROUPED_WITH_DECIMALS.fullmatch(text):
        text = text.replace(grouped[1], "")
    try:
        value = float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        raise ValueError("it isn't a number") from None
    if not math.isfinite(value):
        raise ValueError("it isn't a finite number")
    return value


def whole_number(cell: Any) -> int:
    """1,234 and 1.234 can only be a thousand and more, since the number is whole."""
    if isinstance(cell, str) and (grouped := _GROUPED.fullmatch(cell)):
        if re.fullmatch(r"[+-]?\d+[.,]000", cell):
            raise ValueError(f"its {grouped[1]!r} may mark thousands or decimals; leave it out")
        return int(cell.replace(grouped[1], ""))
    if not (value := number(cell)).is_integer():
        raise ValueError("it isn't a whole number")
    return int(value)


def whole_numbers(cell: Any) -> tuple[int, ...]:
    items = cell if isinstance(cell, list) else re.findall(r"[^\s,;\[\]]+", str(cell))
    return tuple(item if isinstance(item, int) else whole_number(item) for item in items)


class Times:
    """Parses a column of times. The whole column decides their unit and their date order."""

    def __init__(self, cells: list[Any], unit_s: float | None) -> None:
        texts = [str(cell) for cell in cells]
        self._unit_s = unit_s
        self._are_dates = bool(texts and _DATE.search(texts[0]))
        # No trace lasts 30 years, so a number this large counts from 1970, in the unit that fits.
        if texts and (epoch := re.fullmatch(r"1(\d{9}|\d{12}|\d{15}|\d{18})(\.\d*)?", texts[0])):
            self._unit_s = 10.0 ** (9 - len(epoch[1]))
        self._comma_is_decimal = any(
            "," in t and not _GROUPED.fullmatch(t) and "." not in t for t in texts
        )
        days = [(int(m[1]), int(m[3])) for m in map(_DAY_AND_MONTH.match, texts) if m]
        self._day_first = any(first > 12 for first, _ in days)
        month_first = any(second > 12 for _, second in days)
        has_short_years = any(re.match(r"(\d\d?[/.-]){2}\d\d(?!\d)", text) for text in texts[:1])
        dates = {text.split()[0] for text in texts} if days else set()
        # Within one day the order doesn't matter, since only differences count.
        self._order_is_known = len(dates) < 2 or (
            self._day_first != month_first and not has_short_years
        )
        self._has_zone: bool | None = None

    def seconds(self, cell: Any) -> float:
        text = str(cell)
        if self._are_dates:
            return self._date(text).timestamp()
        if not self._unit_s or re.fullmatch(r"20\d{12}", text):
            raise ValueError("its unit isn't clear; write it as 2024-02-01 10:00:00")
        if "," in text and _GROUPED.fullmatch(text) and not self._comma_is_decimal:
            raise ValueError("its comma may mark thousands or decimals; write it as 1234.5")
        return number(text) * self._unit_s

    def _date(self, text: str) -> datetime:
        if not self._order_is_known:
            raise ValueError(
                "the order of its day, month and year isn't clear; write it as 2024-02-01"
            )
        if ":" not in text and "T" not in text:
            raise ValueError("it has no time of day")
        if re.fullmatch(r"[\d:.,]+( ?[AP]M)?", text):
            raise ValueError("it has no date, so its hours or days may have been cut off")
        day_first = self._day_first and bool(_DAY_AND_MONTH.match(text))
        try:
            date = (
                parser.isoparse(text)
                if _WEEK_DATE.match(text)
                else parser.parse(text.replace("_", " "), dayfirst=day_first, default=_DEFAULT_DATE)
            )
        except (ValueError, OverflowError):
            raise ValueError("it isn't a date and time") from None
        if self._has_zone is None:
            self._has_zone = bool(date.tzinfo)
        if self._has_zone != bool(date.tzinfo):
            raise ValueError("some times have a time zone, and some have none")
        return date if date.tzinfo else date.replace(tzinfo=UTC)
