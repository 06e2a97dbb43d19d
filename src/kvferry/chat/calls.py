"""Picking tool calls out of an answer, as its text comes.

Arguments are passed on as they are written. What looks like a call but isn't one stays text.
"""

import json
import re
from collections.abc import Callable, Collection

from kvferry.chat.markup import CallMarkup
from kvferry.chat.said import CallPart, Said, before_marker

_KEYS = ("arguments", "parameters")
_HEAD = re.compile(rf'\{{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:{"|".join(_KEYS)})"\s*:\s*(?=\{{)')
_BARE_HEAD = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?\s*(?=\{)")
_UNFINISHED_BARE_HEAD = re.compile(r"[\w.-]*(\[[\w\[\]]*)?\s*")


class CallReader:
    """Each state takes what it can from `_held`, and returns whether another state follows."""

    def __init__(self, markup: CallMarkup, *, only_one: bool, unannounced: Collection[str]) -> None:
        """An answer may start with a call to one of `unannounced`, without the opener."""
        self._count = 0
        self._unannounced = unannounced
        self._markup = markup
        self._only_one = only_one
        markers = "|".join(map(re.escape, markup.markers))
        self._filler = re.compile(rf"(?:{markers}|[\s,;\[\]}}])*")
        self._end_of_call = re.compile(rf"{markers}|\}}")
        ends = (rf"\s*{re.escape(end)}" for end in (*markup.other_markers, markup.after) if end)
        self._trailer = re.compile(rf"(\s*\}})?({'|'.join(ends)})?")
        self._state: Callable[[], bool] = self._between if unannounced else self._text
        self._follows_call = False
        self._is_wrapped = False
        self._object_at = 0
        self._nesting = _Nesting(0)
        self._held = ""
        self._said = Said()

    @property
    def has_whole_calls(self) -> bool:
        return self._count > 0 and self._state != self._arguments

    def add(self, new: str, *, is_last: bool) -> Said:
        self._held += new
        while self._state():
            pass
        if is_last and not (self._follows_call and self._state != self._head):
            self._said.content += self._held
        said, self._said = self._said, Said()
        return said

    def _text(self) -> bool:
        # The space before a call goes with the call.
        self._said.content += self._take(
            len(before_marker(self._held, self._markup.opener).rstrip())
        )
        return self._held.lstrip().startswith(self._markup.opener) and self._go(self._between)

    def _between(self) -> bool:
        """After an opener or a call. Only now does it show whether a call follows."""
        filler = self._filler.match(self._held)
        assert filler
        rest = self._held[filler.end() :]
        if rest.startswith("{"):
            self._object_at, self._nesting = filler.end(), _Nesting(filler.end())
            return self._go(self._head)
        if self._markup.is_mistrals and self._markup.opener in filler[0]:
            if head := _BARE_HEAD.match(self._held, filler.end()):
                return self._begin(head, is_wrapped=False)
            if _UNFINISHED_BARE_HEAD.fullmatch(rest):
                return False
        starts = (rest, f"[{rest}") if filler[0].endswith("[") else (rest,)
        if any(marker.startswith(start) for marker in self._markup.markers for start in starts):
            return False
        if self._follows_call:
            self._held = self._trailer.sub("", self._held, count=1)
        else:
            self._said.content += self._take(filler.end())
        self._follows_call = False
        return self._go(self._text)

    def _head(self) -> bool:
        if (head := _HEAD.match(self._held, self._object_at)) and self._is_meant(head[1]):
            return self._begin(head, is_wrapped=True)
        if (end := self._nesting.end_in(self._held)) is None:
            return False
        if (call := _as_call(self._held[self._object_at : end])) and self._is_meant(call[0]):
            self._take(end)
            self._say_call(*call)
            return self._go(self._between)
        self._said.content += self._take(end)
        self._follows_call = False
        return self._go(self._text)

    def _arguments(self) -> bool:
        end = self._nesting.end_in(self._held)
        self._nesting.read = 0
        if arguments := self._take(end):
            self._say_call(None, arguments)
        return end is not None and self._go(self._tail if self._is_wrapped else self._between)

    def _tail(self) -> bool:
        """Skip any fields after the arguments."""
        if found := self._end_of_call.search(self._held):
            self._take(found.start())
        return bool(found) and self._go(self._between)

    def _is_meant(self, name: str) -> bool:
        """Plenty of JSON has a name."""
        is_announced = self._follows_call or self._markup.opener in self._held[: self._object_at]
        return is_announced or name in self._unannounced

    def _begin(self, head: re.Match[str], *, is_wrapped: bool) -> bool:
        self._take(head.end())
        self._say_call(head[1], "")
        self._is_wrapped, self._nesting = is_wrapped, _Nesting(0)
        return self._go(self._arguments)

    def _say_call(self, name: str | None, arguments: str) -> None:
        self._count += name is not None
        self._follows_call = True
        if self._count == 1 or not self._only_one:
            self._said.add_call(CallPart(self._count - 1, name, arguments))

    def _take(self, end: int | None) -> str:
        taken = self._held[:end]
        self._held = self._held[len(taken) :]
        return taken

    def _go(self, state: Callable[[], bool]) -> bool:
        self._state = state
        return True


class _Nesting:
    """Follows a JSON object through a text that grows."""

    def __init__(self, start: int) -> None:
        self.read = start
        self._depth = 0
        self._in_string = self._is_escaped = False

    def end_in(self, text: str) -> int | None:
        for character in text[self.read :]:
            self.read += 1
            if self._is_escaped:
                self._is_escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._is_escaped = character == "\\"
            else:
                self._depth += (character == "{") - (character == "}")
                if not self._depth:
                    return self.read
        return None


def _as_call(written: str) -> tuple[str, str] | None:
    """For a call whose fields are in another order, or that has no arguments."""
    try:
        fields = json.loads(written)
        name, arguments = fields.pop("name"), next((fields[k] for k in _KEYS if k in fields), None)
        if not isinstance(name, str) or not name or (arguments is None and fields.keys() - _KEYS):
            return None
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments or {}, ensure_ascii=False)
        (name + arguments).encode()  # An escape may have spelt half a character.
    except (ValueError, KeyError, RecursionError):
        return None
    return name, arguments
