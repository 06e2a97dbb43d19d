"""Recorded agent sessions, one JSON file each."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import msgspec

from kvferry.config.bounds import NonNegativeInt, PositiveInt
from kvferry.config.files import read_text
from kvferry.protocol.block_hashes import blocks_for
from kvferry.protocol.errors import UsageError

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class RecordedTurn:
    think_s: float
    prompt_tokens: int
    output_tokens: int
    hash_ids: tuple[int, ...]
    """Counted from 0 in each file."""
    then: tuple[int, ...] = ()
    """The turns that wait for its end, by index: its agent's next, and the first of subagents."""


@dataclass(frozen=True)
class Session:
    hash_block_tokens: int
    turns: tuple[RecordedTurn, ...]
    first: tuple[int, ...]
    """The turns that wait for no other."""

    @property
    def longest(self) -> int:
        return max(turn.prompt_tokens + turn.output_tokens for turn in self.turns)


class _RequestEntry(msgspec.Struct, rename={"prompt": "in", "output": "out"}):
    """A turn, or a subagent if it has `requests`."""

    prompt: NonNegativeInt | None = None
    output: NonNegativeInt | None = None
    hash_ids: list[int] | None = None
    think_time: Annotated[float, msgspec.Meta(ge=0)] | None = None
    requests: "list[_RequestEntry] | None" = None


class _SessionFile(msgspec.Struct):
    block_size: PositiveInt
    requests: list[_RequestEntry]


def read_sessions(path: Path) -> list[Session]:
    """The sessions of a folder in the order of their names, or the session of one file."""
    try:
        files = sorted(filter(_is_json, path.iterdir())) if path.is_dir() else [path]
    except OSError as error:
        raise UsageError(f"Can't read {path}: {error.strerror}.") from None
    if sessions := [session for file in files if (session := _read_session(file))]:
        return sessions
    raise UsageError(
        f"{path} has no sessions. Each is a .json file with a block_size and a list of requests, "
        "which have in, out and hash_ids."
    )


def _is_json(path: Path) -> bool:
    name = path.name.lower()
    return name.endswith((".json", ".json.gz")) and not name.startswith(".") and not path.is_dir()


def _read_session(path: Path) -> Session | None:
    try:
        content = msgspec.json.decode(read_text(path))
        if not (isinstance(content, dict) and content.keys() & _SessionFile.__struct_fields__):
            log.warning("Left out %s, which has no requests and no block_size.", path)
            return None
        file = msgspec.convert(content, _SessionFile, strict=False)
        reader = _TurnReader(file.block_size)
        first = reader.add_agent(file.requests, "$")
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} can't be read as a session: {error}.") from None
    if not first:
        log.warning("Left out %s, which has no turn with a prompt.", path)
        return None
    return Session(file.block_size, tuple(reader.turns), first)


class _TurnReader:
    def __init__(self, block_size: int) -> None:
        self.turns: list[RecordedTurn] = []
        self._block_size = block_size
        self._ids: dict[int, int] = {}

    def add_agent(self, entries: list[_RequestEntry], where: str) -> tuple[int, ...]:
        """Returns the turns with which the agent begins."""
        first: tuple[int, ...] = ()
        last: int | None = None
        for position, entry in enumerate(entries):
            place, before = f"{where}.requests[{position}]", last
            if entry.requests is not None:
                added = self.add_agent(entry.requests, place)
            elif (turn := self._turn(entry, place)).prompt_tokens:
                last = len(self.turns)
                self.turns.append(turn)
                added = (last,)
            else:
                continue
            if before is None:
                first += added
            else:
                waited_for = self.turns[before]
                self.turns[before] = replace(waited_for, then=waited_for.then + added)
        return first

    def _turn(self, entry: _RequestEntry, place: str) -> RecordedTurn:
        if entry.prompt is None or entry.output is None or entry.hash_ids is None:
            raise ValueError(f"`{place}` needs in, out and hash_ids, or requests of its own")
        if len(entry.hash_ids) > blocks_for(entry.prompt, self._block_size):
            raise ValueError(
                f"`{place}` has {len(entry.hash_ids)} hash_ids for {entry.prompt} tokens, "
                f"and block_size says that each stands for {self._block_size}"
            )
        ids = tuple([self._ids.setdefault(id, len(self._ids)) for id in entry.hash_ids])
        # An engine that has computed a prompt always samples one token.
        return RecordedTurn(entry.think_time or 0.0, entry.prompt, max(1, entry.output), ids)
