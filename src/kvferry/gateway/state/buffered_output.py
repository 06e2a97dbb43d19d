"""Holds an attempt's output back until it is complete, so that the attempt can be repeated."""

from msgspec.structs import replace

from kvferry.protocol.types import Delta, Logprobs


class BufferedOutput:
    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._logprobs: list[Logprobs] = []

    def add(self, delta: Delta) -> Delta | None:
        """With the last, it returns all of them as one."""
        if delta.index != len(self._tokens):
            return None
        self._tokens += delta.tokens
        self._logprobs += delta.logprobs or ()
        if not delta.finish:
            return None
        return replace(delta, index=0, tokens=self._tokens, logprobs=self._logprobs)
