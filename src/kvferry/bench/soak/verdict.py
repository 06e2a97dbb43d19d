"""What a soak found, and whether that passes."""

from collections import Counter
from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any

from kvferry.bench.soak.answers import Received, difference
from kvferry.bench.soak.mix import PlannedRequest

STUCK_S = 120.0
FLAT_BYTES = 4_000_000
FLAT_THREADS = 8
"""A pool keeps a thread for each of the most copies or inputs that it has had at once."""
_FILLER_SHORTFALL_BYTES = 2000
"""A gateway's record of a request of the mix is 1.7 kB larger than a filler's."""
_EXAMPLES = 3


@dataclass(frozen=True)
class ResourceUse:
    """What one process uses, at rest."""

    memory_bytes: int
    files: int
    fillers: int = 0
    """Fillers among a gateway's finished requests. After a long soak's warm-up there are none."""
    threads: int = 0


@dataclass
class Findings:
    requests: Counter[str] = field(default_factory=Counter)
    """By outcome: answered, dropped, cut off, failed, wrong or stuck."""
    examples: dict[str, list[str]] = field(default_factory=dict)
    """The first few of each bad outcome."""
    finishes: Counter[str] = field(default_factory=Counter)
    drops: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    migrations_asked: Counter[str] = field(default_factory=Counter)
    moves: dict[str, int] = field(default_factory=dict)
    """Migrations and resumes, by reason."""
    pressure: dict[str, int] = field(default_factory=dict)
    early: dict[str, ResourceUse] = field(default_factory=dict)
    late: dict[str, ResourceUse] = field(default_factory=dict)
    spared: list[str] = field(default_factory=list)
    """Those that must live through both rests, so that a leak in any role shows."""
    unprovoked_deaths: dict[str, str] = field(default_factory=dict)
    logged_errors: list[str] = field(default_factory=list)
    left_at_rest: list[str] = field(default_factory=list)
    exit_code: int | None = None
    left_after_exit: list[str] = field(default_factory=list)
    cut_short_by: str | None = None

    def count(self, request: PlannedRequest, got: Received, undisturbed: Received) -> None:
        outcome, why = str(got.ending), got.error
        if not why and (why := difference(got, undisturbed)):
            outcome = "wrong"
        self.requests[outcome] += 1
        self.finishes.update(finish for c in got.choices.values() for finish in c.finishes)
        if why and len(examples := self.examples.setdefault(outcome, [])) < _EXAMPLES:
            examples.append(f"{got.id or 'one without a reply'}: {why}")
        if got.ending == "dropped":
            streaming = "mid-stream" if got.tokens else "before a first token"
            self.drops[streaming if request.body["stream"] else "awaiting a whole reply"] += 1

    def long_lived(self) -> list[tuple[str, ResourceUse, ResourceUse]]:
        return [(id, use, self.late[id]) for id, use in self.early.items() if id in self.late]


def own_files(files: dict[int, list[int | None]]) -> dict[int, int]:
    """Two instances keep a connection for a minute after a copy: a buffer, and a socket each.

    How many there are depends on the last burst, so those between the living aren't counted.
    """
    holders = Counter(inode for inodes in files.values() for inode in set(inodes) if inode)
    kept = {id: [inode for inode in files[id] if inode and holders[inode] > 1] for id in files}
    return {id: len(files[id]) - len(kept[id]) - len(set(kept[id])) for id in files}


def members_of(status: dict[str, Any]) -> list[dict[str, Any]]:
    schedulers = status["scheduler"], *status["standby_schedulers"]
    return [*status["gateways"], *schedulers, *status["instances"]]


def unhealed(status: dict[str, Any], hit: Set[str]) -> list[str]:
    """A frozen process shows as ready until its heartbeat is missed, so `hit` names those."""
    members = members_of(status)
    return [f"{m['id']} is {m['state']}" for m in members if m["state"] != "ready"] + [
        f"{m['id']} hasn't been replaced" for m in members if m["id"] in hit
    ]


def left_at_rest(
    status: dict[str, Any], live: list[dict[str, Any]], instances: int, descendants: set[int]
) -> list[str]:
    """What a cluster without clients or faults shouldn't have."""
    left = []
    if (count := len(status["instances"])) != instances:
        left.append(f"there are {count} instances, not {instances}")
    if status["queued"]:
        left.append(f"{status['queued']} requests are queued")
    left += [f"{request['id']} is {request['state']}" for request in live]
    for gauge in "running", "waiting", "blocks_held", "blocks_swapped":
        left += [f"{i['id']} has {i[gauge]} {gauge}" for i in status["instances"] if i[gauge]]
    strays = descendants - {member["pid"] for member in members_of(status)}
    return left + [f"process {pid} belongs to no member" for pid in sorted(strays)]


def causes(found: Findings) -> list[str]:
    """Why the soak fails. Empty if it passes."""
    lists = {
        "Processes died that no fault had hit": [
            f"{id}: {why}" for id, why in found.unprovoked_deaths.items()
        ],
        "The server logged errors": found.logged_errors,
        "Left at rest": found.left_at_rest,
        "Left after the server's exit": found.left_after_exit,
    }
    result = (
        [f"It was cut short. {found.cut_short_by}"] if found.cut_short_by else _unchecked(found)
    )
    for outcome in "failed", "wrong", "stuck":
        if count := found.requests[outcome]:
            result.append(f"Requests {outcome}: {count}. {'; '.join(found.examples[outcome])}")
    result += [f"{what}: {_some(items)}" for what, items in lists.items() if items]
    for id, early, late in found.long_lived():
        limit = FLAT_BYTES + _FILLER_SHORTFALL_BYTES * (early.fillers - late.fillers)
        if (grown := late.memory_bytes - early.memory_bytes) > limit:
            result.append(f"The memory of {id} grew {grown / 1e6:.1f} MB, over {limit / 1e6:.1f}.")
        if late.threads > early.threads + FLAT_THREADS:
            result.append(f"The threads of {id} grew from {early.threads} to {late.threads}.")
    result += grown_files(found)
    if found.exit_code != 0:
        result.append(f"The server's exit code was {found.exit_code}.")
    return result


def grown_files(found: Findings) -> list[str]:
    return [
        f"The open files of {id} grew from {early.files} to {late.files}."
        for id, early, late in found.long_lived()
        if late.files > early.files
    ]


def _unchecked(found: Findings) -> list[str]:
    """A soak mustn't pass for having checked nothing."""
    needs = {
        "No request was answered.": found.requests["answered"],
        "There was no fault. Give it a longer --duration-s.": found.faults.total(),
        "No process was measured at both rests.": found.long_lived(),
        **{f"The {id} didn't live through both rests.": id in found.late for id in found.spared},
    }
    return [lack for lack, is_met in needs.items() if not is_met]


def _some(items: list[str]) -> str:
    more = len(items) - _EXAMPLES
    return "; ".join(items[:_EXAMPLES]) + (f"; and {more} more" if more > 0 else "")
