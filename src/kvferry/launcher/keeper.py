"""Keeps one unit alive: places it, watches it, and replaces it.

A gateway and the scheduler are each kept as a unit of one.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import zip_longest
from typing import Protocol

from kvferry.launcher.members import EventLog, Member
from kvferry.launcher.process_spec import ProcessSpec, RoleName
from kvferry.launcher.runtime import Location, Runtime
from kvferry.protocol.errors import CommandError, UsageError
from kvferry.rpc.settings import RELINK_S
from kvferry.scheduler.settings import GRACE_S

log = logging.getLogger(__name__)

_POLL_S = 0.05
_RELINK_POLLS = round(RELINK_S / _POLL_S)
_PROGRESS_POLLS = 200
_OVERDUE_S = 10.0
"""Room and upstreams aren't ours to make, so nothing waits longer than this for them."""
_STABLE_S = 15.0


def back_off_s(failures: int) -> float:
    """The wait before a restart, after this many short lives in a row."""
    return 0.0 if failures <= 1 else min(30.0, 2.0 ** min(failures - 3, 5))


class Overseer(Protocol):
    runtime: Runtime
    events: EventLog
    cordons: set[Location]
    whole: asyncio.Event
    """Set once the cluster has first been whole. Until then, a death ends the server."""

    def could_serve(self) -> bool: ...

    def changed(self) -> None: ...


class Keeper:
    def __init__(
        self, name: str, spec: Callable[[], list[ProcessSpec]], overseer: Overseer, reason: str
    ) -> None:
        self.name = name
        self.is_on_trial = False
        """An operator may have added it by mistake, so it gets no second life."""
        self.is_retired = False
        self._spec = spec
        self._overseer = overseer
        self._events = overseer.events
        self.members: list[Member] = []
        self._begin(reason)

    @property
    def role(self) -> RoleName:
        return self.members[0].spec.role

    @property
    def is_ready(self) -> bool:
        return all(member.state == "ready" for member in self.members)

    def retire(self) -> None:
        """Its present life is its last."""
        self.is_retired = True

    async def run(self) -> None:
        """Until its unit has gone and isn't to be restarted."""
        failures = 0
        while True:
            members, first = self.members, self.members[0]
            try:
                deaths = await self._live()
            except OSError as error:  # out of files, memory or processes, which may pass
                if not self._overseer.whole.is_set():
                    raise CommandError(f"Can't start {first.id}: {error}.") from None
                log.warning("Can't start %s, and will try again: %s", first.id, error)
            else:
                self._record_ends(deaths)
            if not self._is_drained:
                lived_s = time.monotonic() - first.ready_at if first.ready_at else 0.0
                failures = 1 if lived_s > _STABLE_S else failures + 1
                with suppress(TimeoutError):
                    await asyncio.wait_for(first.drained.wait(), back_off_s(failures))
            for member in members:
                member.gone.set()
            if self.is_retired or self.is_on_trial:
                return
            self._begin(f"it replaces {', '.join(member.id for member in members)}")

    def _begin(self, reason: str) -> None:
        before, self.members = self.members, [Member(spec) for spec in self._spec()]
        self.notes: dict[str, bytes] = {}
        """What its ranks leave for each other as they load."""
        for member, old in zip_longest(self.members, before):
            member.follows_death = bool(old and not old.drained.is_set())
            self._events.record("start", member.id, reason, replaces=old and old.id)

    @property
    def _is_drained(self) -> bool:
        return all(member.drained.is_set() for member in self.members)

    async def _live(self) -> dict[Member, str]:
        """Returns who died, and how."""
        if not await self._place():
            return {}
        try:
            deaths = await self._watch()
            if not self._is_drained and len(self.members) > 1 and self._overseer.whole.is_set():
                deaths |= await self._fail_over(deaths)
            return deaths
        finally:
            for member in self.members:
                member.is_alive = member.is_linked = False
            self._overseer.changed()
            ends = asyncio.gather(*(m.process.end() for m in self.members if m.process))
            try:
                await asyncio.shield(ends)
            finally:
                await ends  # even if the server stops meanwhile

    async def _place(self) -> bool:
        overseer, began = self._overseer, time.monotonic()
        specs = [member.spec for member in self.members]

        async def place() -> None:
            processes = await overseer.runtime.place(specs, overseer.cordons, self._wait_for)
            for member, process in zip(self.members, processes, strict=True):
                member.process, member.waits_for, member.is_overdue = process, None, False

        placing = asyncio.create_task(place())
        try:
            while not (placing.done() or self._is_drained):
                await asyncio.wait([placing], timeout=_POLL_S)
                if self.members[0].waits_for:
                    self._check_overdue(time.monotonic() - began)
        finally:
            placing.cancel()
            await asyncio.wait([placing])
        return not placing.cancelled() and placing.result() is None

    def _wait_for(self, lack: str) -> None:
        for member in self.members:
            if member.waits_for != lack:
                member.waits_for = lack
                self._events.record("wait", member.id, lack)

    async def _watch(self) -> dict[Member, str]:
        """Until it is drained or broken."""
        began, unlinked_polls = time.monotonic(), dict.fromkeys(self.members, 0)
        while not self._is_drained:
            await asyncio.sleep(_POLL_S)
            for member, polls in unlinked_polls.items():
                unlinked_polls[member] = polls = 0 if member.is_linked else polls + 1
                if cause := self._check(member, time.monotonic() - began, polls):
                    return {member: cause}
            # A rank is usually stranded by a death, which is the better thing to report.
            if not any(unlinked_polls.values()) and any(m.stranded_because for m in self.members):
                break
        return {}

    async def _fail_over(self, lost: dict[Member, str]) -> dict[Member, str]:
        """Keep the survivors until their requests have left. Returns those that die meanwhile.

        A frozen rank is left alone until then too: its end might take a survivor's vLLM with it.
        """
        for member in self.members:
            member.is_failing_over = True
            if member in lost:
                member.is_alive = member.is_linked = False
        causes = [f"it lost {member.id}, as {cause}" for member, cause in lost.items()]
        causes += [f"{m.id}: {m.stranded_because}" for m in self.members if m.stranded_because]
        self._events.record("failover", self.name, causes[0])
        self._overseer.changed()
        limit_s = self.members[0].spec.settings.scheduling.failover_timeout_s + GRACE_S
        with suppress(TimeoutError):
            async with asyncio.timeout(limit_s):
                while any(m.is_linked and not m.emptied.is_set() for m in self.members):  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_S)
        endings = {m: m.process and m.process.ending for m in self.members if m not in lost}
        return {member: ending for member, ending in endings.items() if ending}

    def _check(self, member: Member, waited_s: float, unlinked_polls: int) -> str | None:
        """Returns why it has to go, if it has to."""
        assert member.process
        limit_s = member.spec.settings.cluster.startup_timeout_s
        if ending := member.process.ending:
            return ending
        if member.hello and unlinked_polls > _RELINK_POLLS:
            return "it stopped answering heartbeats"
        if member.ready_at:
            return None
        if member.is_serving:
            member.ready_at, member.loaded_in_s = time.monotonic(), waited_s
            where = f" on {member.node}" if member.spec.host else ""
            self._events.record("ready", member.id, f"it loaded in {waited_s:.1f} s{where}")
            self._overseer.changed()
        elif member.spec.assignment.upstream and self._overseer.could_serve():
            self._check_overdue(waited_s)
        elif waited_s > limit_s:
            return f"it wasn't ready in {limit_s:g} s (--startup-timeout-s)"
        elif unlinked_polls and unlinked_polls % _PROGRESS_POLLS == 0:
            log.info("%s: Still loading, after %.0f s", member.id, waited_s)
        return None

    def _check_overdue(self, waited_s: float) -> None:
        if waited_s > _OVERDUE_S and self._overseer.could_serve():
            for member in self.members:
                if not member.is_overdue:
                    member.is_overdue = True
                    self._overseer.changed()

    def _record_ends(self, deaths: dict[Member, str]) -> None:
        for member, cause in deaths.items():
            self._record_death(member, cause)
        if deaths:
            reason = f"its unit lost {next(iter(deaths)).id}"
        else:
            reason = "it was drained" if self._is_drained else "its unit's ranks lost each other"
        for member in self.members:
            if member not in deaths:
                self._events.record("stop", member.id, reason)

    def _record_death(self, member: Member, cause: str) -> None:
        assert member.process
        code, lines = member.process.exit_code, tuple(member.process.last_lines)
        spec = member.spec
        may_go = spec.assignment.upstream and (
            member.ready_at or spec.assignment not in spec.plan.assignments
        )
        if not (self._overseer.whole.is_set() or may_go):
            where = f" on {member.node}" if spec.host else ""
            if code == 2 and lines:
                raise UsageError(f"{member.id}{where}: {lines[-1]}" if where else lines[-1])
            raise CommandError(
                "\n".join((f"{member.id} didn't start{where}: {cause}.", *lines[-3:]))
            )
        self._events.record("death", member.id, cause, exit_code=code, last_lines=lines)
