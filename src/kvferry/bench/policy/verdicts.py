"""The rows that a part of the benchmark returns."""

from typing import Any

Tables = dict[str, list[dict[str, Any]]]


def verdict(figure: str, ratio: float, target: float) -> dict[str, Any]:
    return {"figure": figure, "times better": ratio, "target": target, "met": ratio >= target}
