"""Keeps an instance in every seat: starts it, watches it, and replaces it."""

import asyncio
import logging
import secrets
import signal
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Any

from kvferry.engines.plan import Plan, Seat, added_seat
from kvferry.gateway.gateway import Gateway
from kvferry.instance.settings import Launch
from kvferry.links.switchboard import Switchboard
from kvferry.protocol.errors import CommandError, UsageError
from kvferry.protocol.events import Event, EventKind
from kvferry.protocol.messages import SCHEDULER, VERSION, Hello, Phase
from kvferry.protocol.roles import Action
from kvferry.runtime.child import Child
from kvferry.runtime.settings import ServeSettings
from kvferry.scheduler.policy import Policy
from kvferry.scheduler.scheduler import Drained, Scheduler

log = logging.getLogger(__name__)

_POLL_S = 0.05
_RELINK_POLLS = 40
"""An instance whose links broke gets this long to answer again. Only then is it killed."""
_PROGRESS_POLLS = 200
_UPSTREAM_WAIT_S = 10.0
"""An upstream isn't ours to start, so nothing waits longer than this for one that is down."""
_STABLE_S = 15.0
_EVENTS_KEPT = 1000


def back_off_s(failures: int) -> float:
    """The wait before a restart, after this many short lives in a row."""
    return 0.0 if failures <= 1 else min(30.0, 2.0 ** min(failures - 3, 5))


@dataclass
class _Member:
    id: str
    unit: str
    child: Child
    ready_at: float | None = None
    restart: bool = True
    is_overdue: bool = False
    """It waits for an upstream that is down."""
    drained: asyncio.Event = field(default_factory=asyncio.Event)
    gone: asyncio.Event = field(default_factory=asyncio.Event)


class Supervisor:
    def __init__(
        self,
        plan: Plan,
        fingerprint: str,
        settings: ServeSettings,
        policy: Policy,
        gateway: Gateway,
        folder: Path,
    ) -> None:
        self.events: deque[Event] = deque(maxlen=_EVENTS_KEPT)
        self.all_ready = asyncio.Event()
        self._plan = plan
        self._settings = settings
        self._gateway = gateway
        self._folder = folder
        self.policy = settings.policy.policy
        self._scheduler = Scheduler(settings.scheduling, policy, secrets.randbits(62))
        hello = Hello(VERSION, fingerprint, SCHEDULER)
        self._board = Switchboard(hello, self._scheduler, self._on_action, settings.links)
        self._members: dict[int, _Member] = {}
        self._indexes = count(len(plan.seats))
        self._tasks = asyncio.TaskGroup()
        self._serials = count(secrets.randbelow(0xF000))

    async def run(self) -> None:
        """Until cancelled. Raises if an instance fails before the cluster has ever been whole."""
        self._board.join(self._gateway.board)
        async with self._tasks as tasks:
            tasks.create_task(self._board.keep_time())
            for index, seat in enumerate(self._plan.seats):
                tasks.create_task(self._keep_filled(index, seat))

    @property
    def queued(self) -> int:
        return len(self._scheduler.cluster.queue)

    def instances(self) -> list[dict[str, Any]]:
        return [self._describe(member) for _, member in sorted(self._members.items())]

    async def add(self, upstream: str) -> dict[str, Any]:
        """Returns once it is ready or overdue. Raises `UsageError` if it can't be used."""
        taken = [member.child.launch.seat for member in self._members.values()]
        seat, index = added_seat(self._plan, taken, upstream), next(self._indexes)
        member = self._members[index] = self._start(index, seat, "an operator added it")
        member.restart = False  # until it has proved to be more than a mistake
        self._tasks.create_task(self._keep_filled(index, seat))
        while not (member.ready_at or member.is_overdue):
            if member.gone.is_set():
                lines = () if member.drained.is_set() else member.child.last_lines
                raise UsageError(next(reversed(lines), "It was drained before it was ready."))
            await asyncio.sleep(_POLL_S)
        member.restart = True
        return self._describe(member)

    async def drain(self, instance: str, *, restart: bool) -> None:
        member = next(member for member in self._members.values() if member.id == instance)
        member.restart = restart
        self._record(
            "drain", member, f"an operator is {'restarting' if restart else 'removing'} it"
        )
        if self._is_linked(member):
            self._board.perform(self._scheduler.drain(instance, time.monotonic()))
        else:
            member.drained.set()
        await member.gone.wait()

    async def _keep_filled(self, index: int, seat: Seat) -> None:
        reason, failures = "the server is starting", 0
        while True:
            try:
                if not (member := self._members.get(index)) or member.gone.is_set():
                    member = self._members[index] = self._start(index, seat, reason)
            except OSError as error:  # out of files, memory or processes, which may pass
                if not self.all_ready.is_set():
                    raise CommandError(f"Can't start an instance: {error}.") from None
                failures += 1
                log.warning("Can't start an instance, and will try again: %s", error)
                await asyncio.sleep(back_off_s(failures))
                continue
            try:
                cause = await self._watch(member)
            finally:
                await member.child.end()
            if cause:
                self._record_death(member, cause)
                lived_s = time.monotonic() - member.ready_at if member.ready_at else 0.0
                failures = 1 if lived_s > _STABLE_S else failures + 1
                with suppress(TimeoutError):
                    await asyncio.wait_for(member.drained.wait(), back_off_s(failures))
            else:
                self._record("stop", member, "it was drained")
            member.gone.set()
            if not member.restart:
                del self._members[index]
                self._check_all_ready()
                return
            reason = f"it replaces {member.id}"

    def _start(self, index: int, seat: Seat, reason: str) -> _Member:
        id, settings = f"i{index}-{next(self._serials):04x}", self._settings
        path = str(self._folder / id)
        launch = Launch(
            id, path, self._plan, seat, settings.instance, settings.links, settings.transfer
        )
        member = _Member(id, f"u{index}", Child(launch))
        self._record("start", member, reason)
        return member

    async def _watch(self, member: _Member) -> str | None:
        """Returns why the instance has to go, or None once it is drained."""
        path, limit_s = member.child.launch.socket_path, self._settings.cluster.startup_timeout_s
        dials = [asyncio.create_task(b.dial(path)) for b in (self._board, self._gateway.board)]
        began, unlinked_polls = time.monotonic(), 0
        try:
            while not member.drained.is_set():
                await asyncio.sleep(_POLL_S)
                unlinked_polls = 0 if self._is_linked(member) else unlinked_polls + 1
                waited_s = time.monotonic() - began
                if (code := member.child.exit_code) is not None:
                    return _describe_exit(code)
                if error := next((dial.exception() for dial in dials if dial.done()), None):
                    log.debug("The link to %s failed", member.id, exc_info=error)
                    return f"its link failed: {error!r}"
                if member.ready_at:
                    if unlinked_polls > _RELINK_POLLS:
                        return "it stopped answering heartbeats"
                elif not unlinked_polls:
                    self._on_ready(member, waited_s)
                elif member.child.launch.seat.upstream and self._could_serve():
                    member.is_overdue = waited_s > _UPSTREAM_WAIT_S
                    self._check_all_ready()
                elif waited_s > limit_s:
                    return f"it wasn't ready in {limit_s:g} s (--startup-timeout-s)"
                elif unlinked_polls % _PROGRESS_POLLS == 0:
                    log.info("%s: Still loading, after %.0f s", member.id, waited_s)
            return None
        finally:
            for dial in dials:
                dial.cancel()

    def _on_ready(self, member: _Member, waited_s: float) -> None:
        member.ready_at = time.monotonic()
        self._record("ready", member, f"it loaded in {waited_s:.1f} s")
        self._check_all_ready()

    def _could_serve(self) -> bool:
        return self.all_ready.is_set() or any(m.ready_at for m in self._members.values())

    def _check_all_ready(self) -> None:
        if all(member.ready_at or member.is_overdue for member in self._members.values()):
            self.all_ready.set()

    def _on_action(self, action: Action) -> None:
        assert isinstance(action, Drained)
        for member in self._members.values():
            if member.id == action.instance:
                member.drained.set()

    def _is_linked(self, member: _Member) -> bool:
        id = member.id
        return id in self._scheduler.cluster.instances and id in self._gateway.ledgers.instances

    def _record_death(self, member: _Member, cause: str) -> None:
        code, lines = member.child.exit_code, tuple(member.child.last_lines)
        seat = member.child.launch.seat
        may_go = seat.upstream and (member.ready_at or seat not in self._plan.seats)
        if not (self.all_ready.is_set() or may_go):
            if code == 2 and lines:
                raise UsageError(lines[-1])
            raise CommandError("\n".join((f"{member.id} didn't start: {cause}.", *lines[-3:])))
        self._record("death", member, cause, exit_code=code, last_lines=lines)

    def _record(self, kind: EventKind, member: _Member, reason: str, **details: Any) -> None:
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        self.events.append(Event(now, kind, member.id, reason, **details))
        level = logging.WARNING if kind == "death" else logging.INFO
        log.log(level, "%s %s: %s", member.id, kind, reason)

    def _describe(self, member: _Member) -> dict[str, Any]:
        view, seat = self._scheduler.cluster.instances.get(member.id), member.child.launch.seat
        if view and member.ready_at and self._is_linked(member):
            state = "ready" if view.drain_deadline is None else "draining"
        else:
            is_loading = not member.ready_at and member.child.exit_code is None
            state = "starting" if is_loading else "broken"
        return {
            "id": member.id,
            "unit": member.unit,
            "role": "mixed",
            "state": state,
            "engine": self._plan.settings.engine,
            "node": "127.0.0.1",
            "devices": seat.devices,
            "upstream": seat.upstream,
            "abilities": sorted(view.capacity.abilities) if view else [],
            "pid": member.child.pid,
            "running": sum(r.phase is Phase.RUNNING for r in view.load.residents) if view else 0,
            "waiting": view.waiting if view else 0,
            "blocks_total": view.capacity.blocks if view else 0,
            "blocks_held": view.load.blocks_held if view else 0,
            "blocks_cached": view.load.blocks_cached if view else 0,
            "blocks_swapped": view.load.blocks_swapped if view else 0,
        }


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"it exited with code {code}"
    with suppress(ValueError):
        return f"it was killed by {signal.Signals(-code).name}"
    return f"it was killed by signal {-code}"
