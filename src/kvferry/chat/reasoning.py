"""Splitting the reasoning off the start of an answer, as its text comes."""

from kvferry.chat.markup import ReasoningMarkup
from kvferry.chat.said import Said, before_marker


class ReasoningReader:
    def __init__(self, markup: ReasoningMarkup, *, is_open: bool) -> None:
        self._markup = markup
        self._is_open = is_open
        self._may_open = True
        self._held = ""

    def add(self, new: str, *, is_last: bool) -> Said:
        opener, closer = self._markup.opener, self._markup.closer
        text, self._held = self._held + new, ""
        if self._may_open:
            start = text.lstrip()
            if start.startswith(opener):
                text, self._is_open = start.removeprefix(opener), True
            elif opener.startswith(start) and not is_last:
                self._held = text
                return Said()
            self._may_open = False
        if not self._is_open:
            return Said(text)
        reasoning, closed, content = text.partition(closer)
        if closed or is_last:
            self._is_open = False
            return Said(content, reasoning)
        reasoning = before_marker(text, closer)
        self._held = text[len(reasoning) :]
        return Said(reasoning=reasoning)
