"""Tokenizing text that continues other text."""

from collections.abc import Callable

_ANCHORS = ("\n", "0", "a")


def encode_mid_text(encode: Callable[[str], list[int]], text: str) -> list[int]:
    """Many tokenizers put a space before whatever they encode, so it goes behind an anchor."""
    for anchor in _ANCHORS if text else ():
        lead, whole = encode(anchor), encode(anchor + text)
        if whole[: len(lead)] == lead:
            return whole[len(lead) :]
    return encode(text)
