"""Incremental detokenization and stop strings. Text that was returned is never taken back."""

from collections.abc import Sequence

from kvferry.models.tokenizer import Tokenizer

_PARTIAL_CHARACTER = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 8


class Detokenizer:
    """Decodes each token behind the last ones, since its spelling may depend on them."""

    def __init__(self, tokenizer: Tokenizer, follows: Sequence[int] = ()) -> None:
        """`follows` are the tokens before the first one. Special tokens have no text."""
        self._tokenizer = tokenizer
        self._spellings = tokenizer.spellings
        self._pending: list[int] = []
        # Context that is cut inside a character would spoil the bytes that follow it.
        recent = [t for t in follows[-_CONTEXT_TOKENS:] if t not in tokenizer.special_ids]
        while recent and _PARTIAL_CHARACTER in tokenizer.decode(recent):
            del recent[0]
        self._context = recent
        self._follows_text = False
        self._returned = 0
        """How many characters of the pending tokens have been returned."""

    def add(self, token: int) -> str:
        if self._follows_text and (text := self._spellings[token]):
            self._context = [token]
            return text
        if token in self._tokenizer.special_ids:
            return ""
        self._pending.append(token)
        text = self.rest()
        self._follows_text = bool(text) and not text.endswith(_PARTIAL_CHARACTER)
        if self._follows_text:
            self._context, self._pending, self._returned = self._pending, [], 0
            return text
        if len(self._pending) < 2 * _CONTEXT_TOKENS:
            return ""
        # Only its last character can still change, and decoding it all again would be quadratic.
        self._context, self._pending = [], self._pending[-_CONTEXT_TOKENS:]
        self._returned = max(0, len(self._tokenizer.decode(self._pending)) - 1)
        return text[:-1]

    def flush(self) -> str:
        """Give up on the character that is held back."""
        text, self._pending, self._returned = self.rest(), [], 0
        return text

    def rest(self) -> str:
        """The text held back because it ends mid-character."""
        if not self._pending:
            return ""
        decode = self._tokenizer.decode
        return decode(self._context + self._pending)[len(decode(self._context)) + self._returned :]


class StopStrings:
    """Cuts text at the first stop string, and holds back whatever may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.matched: str | None = None
        self.held = ""
        self._stops = stops
        self._longest = max(map(len, stops), default=0)

    @property
    def found(self) -> bool:
        return self.matched is not None

    def add(self, new: str, *, armed: bool = True) -> str:
        """The text that is safe to send. A stop string counts only if it ends while `armed`."""
        text = self.held + new
        if armed:
            starts = {s: text.find(s, max(0, len(self.held) - len(s) + 1)) for s in self._stops}
            if found := [(start, stop) for stop, start in starts.items() if start >= 0]:
                (start, self.matched), self.held = min(found), ""
                return text[:start]
        cut = max(0, len(text) - self._longest + 1)
        while cut < len(text) and not any(stop.startswith(text[cut:]) for stop in self._stops):
            cut += 1
        self.held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self.held = self.held, ""
        return held
