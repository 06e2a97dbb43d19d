"""Keeps every process of the cluster alive, and tells them of each other."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any

from kvferry.engines.plan import DeviceAssignment
from kvferry.launcher.keeper import Keeper
from kvferry.launcher.members import EventLog, Member
from kvferry.launcher.process_spec import ProcessSpec, RoleName
from kvferry.launcher.runtime import Location, Runtime
from kvferry.observe.bus import EventBus
from kvferry.observe.records_file import RecordsFile
from kvferry.protocol import control
from kvferry.protocol.errors import CallError
from kvferry.protocol.messages import SUPERVISOR, Hello
from kvferry.protocol.types import PdRole, Unit
from kvferry.rpc.control_channel import ControlChannel
from kvferry.scheduler.settings import GRACE_S
from kvferry.scheduler.sizes import next_pd_role

Answerer = Callable[[control.Call], Awaitable[Any]]

_SURVEY_WAIT_S = 1.0


class Supervisor:
    def __init__(
        self,
        common: ProcessSpec,
        runtime: Runtime,
        records: RecordsFile | None,
    ) -> None:
        """`common` is what all launches share."""
        self.common = replace(common, id=SUPERVISOR)
        self.runtime = runtime
        self.bus = EventBus(common.settings.observing, records)
        self.events = EventLog(self.bus.report)
        self.cordons: set[Location] = set()
        self.keepers: list[Keeper] = []
        self.lodgers: list[Member] = []
        """The roles that share this process."""
        self.whole = asyncio.Event()
        links = common.settings.links
        self.calls = ControlChannel(
            self.common.hello, self._answer, self._on_link, links, common.secret
        )
        self.admin: Answerer = lambda _: asyncio.sleep(0)
        """It answers operators."""
        self.last_survey: dict[str, Any] = {"queued": 0, "loads": {}}
        self._records = records
        self._membership = control.Membership()
        self._tasks = asyncio.TaskGroup()
        self._serials = count(secrets.randbelow(0xF000))
        self._indexes = count()

    async def run(self) -> None:
        """Until cancelled. Raises if a process fails before the cluster has ever been whole."""
        common, reason = self.common, "the server is starting"
        async with self.calls.transport.listen(common.listens_at) as address, self._tasks:
            self.common = replace(common, supervisor=address)
            if not self.lodgers:
                self._keep("scheduler", 0, [DeviceAssignment()], reason)
                for index in range(common.settings.cluster.gateways):
                    self._keep("gateway", index, [DeviceAssignment()], reason)
            assignments, size = common.plan.assignments, common.settings.size.unit_size
            for first in range(0, len(assignments), size):
                self.add_unit(assignments[first : first + size], reason)
            await asyncio.Event().wait()

    def spec(self, role: RoleName, index: int, assignment: DeviceAssignment) -> ProcessSpec:
        id = f"{role[0]}{index}-{next(self._serials):04x}"
        folder = f"{self.common.folder}/{id}"
        return replace(
            self.common, role=role, id=id, index=index, folder=folder, assignment=assignment
        )

    def add_unit(self, assignments: list[DeviceAssignment], reason: str) -> Keeper:
        pd_roles = [
            unit.members[0].spec.unit.pd_role for unit in self.units() if not unit.is_retired
        ]
        pd_role = next_pd_role(pd_roles, self.common.settings.scheduling)
        return self._keep("instance", next(self._indexes), assignments, reason, pd_role)

    def units(self) -> list[Keeper]:
        return [keeper for keeper in self.keepers if keeper.role == "instance"]

    def members(self, role: RoleName | None = None) -> Iterator[Member]:
        kept = (member for keeper in self.keepers for member in keeper.members)
        return (m for m in (*self.lodgers, *kept) if role in (None, m.spec.role))

    def linked(self, role: RoleName) -> list[Member]:
        return [member for member in self.members(role) if member.is_linked]

    def could_serve(self) -> bool:
        return self.whole.is_set() or any(member.ready_at for member in self.members("instance"))

    def changed(self) -> None:
        """Tell the gateways and the scheduler, if it concerns them."""
        members, before = list(self.members()), self._membership
        if self.keepers and all(member.ready_at or member.is_overdue for member in members):
            self.whole.set()
        hellos = [member.hello for member in self.linked("instance") if member.hello]
        sizes = (hello.instance.capacity.longest for hello in hellos if hello.instance)
        self._membership = control.Membership(
            next((m.hello.address for m in self.members("scheduler") if m.hello), None),
            # One that has lost only its link to us goes on serving, until it is killed.
            {
                m.id: str(m.hello.address)
                for m in self.members("instance")
                if m.is_alive and m.hello
            },
            {m.id: reason for m in self.members("instance") if (reason := m.leaves_for)},
            min(sizes, default=before.pool_tokens),
            self.whole.is_set(),
        )
        if self._membership != before:
            for member in (*self.linked("scheduler"), *self.linked("gateway")):
                self.calls.tell(member.id, self._membership)

    def drain(self, unit: Keeper, reason: str) -> None:
        """Its members are `gone` when that is done."""
        for member in unit.members:
            if not member.is_draining:
                member.is_draining = True
                self.events.record("drain", member.id, reason)
                self._tasks.create_task(self._drain(member))
        self.changed()

    async def survey(self) -> bool:
        """Bring `last_survey` up to date, unless the scheduler is away."""
        for scheduler in self.linked("scheduler"):
            with suppress(CallError, TimeoutError):
                async with asyncio.timeout(_SURVEY_WAIT_S):
                    self.last_survey = await self.calls.ask(scheduler.id, control.GetLoads())
                    return True
        return False

    async def flush(self, limit_s: float, *, writes: bool = False) -> None:
        """Have everyone report what has happened so far. One that is frozen is left out."""
        members = *self.linked("gateway"), *self.linked("instance")
        asks = (self.calls.ask(member.id, control.Flush(writes)) for member in members)
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*asks, return_exceptions=True), limit_s)

    async def ask_gateways(self, call: control.Call) -> list[Any]:
        """The answers of those that live to give one."""

        async def ask(gateway: Member) -> list[Any]:
            with suppress(CallError):
                return [await self.calls.ask(gateway.id, call)]
            return []

        answers = await asyncio.gather(*(ask(m) for m in self.linked("gateway")))
        return [answer for some in answers for answer in some]

    async def close_gateways(self, limit_s: float | None) -> None:
        for keeper in self.keepers:
            if keeper.role == "gateway":
                keeper.retire()
        await self.ask_gateways(control.Close(limit_s))

    def _keep(
        self,
        role: RoleName,
        index: int,
        assignments: list[DeviceAssignment],
        reason: str,
        pd_role: PdRole = "mixed",
    ) -> Keeper:
        def spec() -> list[ProcessSpec]:
            first = index * len(assignments)
            ranks = [
                self.spec(role, first + rank, assignment)
                for rank, assignment in enumerate(assignments)
            ]
            return [replace(rank, unit=Unit(ranks[0].id, len(ranks), pd_role)) for rank in ranks]

        async def run() -> None:
            await keeper.run()
            self.keepers.remove(keeper)
            self.changed()

        self.keepers.append(keeper := Keeper(f"u{index}", spec, self, reason))
        self._tasks.create_task(run())
        return keeper

    async def _drain(self, member: Member) -> None:
        """The scheduler empties an instance, if it can reach it. Otherwise a kill does."""
        settings = member.spec.settings
        with suppress(CallError, TimeoutError):
            if member.spec.role == "gateway":
                close = control.Close(settings.cluster.shutdown_timeout_s, leaves_port=True)
                await self.calls.ask(member.id, close)
            elif member.is_linked:
                limit_s = settings.scheduling.drain_timeout_s + GRACE_S
                await asyncio.wait_for(member.emptied.wait(), limit_s)
                await asyncio.wait_for(
                    self.calls.ask(member.id, control.Flush(writes=True)), GRACE_S
                )
        member.drained.set()

    def _member(self, id: str) -> Member | None:
        return next((member for member in self.members() if member.id == id), None)

    def _on_link(self, peer: str, hello: Hello | None) -> None:
        if not hello and self._records:
            self._records.lose(peer)
        if not (member := self._member(peer)) or not member.is_alive:
            return
        member.is_linked, member.hello = bool(hello), hello or member.hello
        member.is_serving |= member.spec.role == "scheduler"
        self.changed()
        if hello and member.spec.role != "instance":
            self.calls.tell(peer, self._membership)

    async def _answer(self, peer: str, call: control.Call) -> Any:
        match call:
            case control.Reachable(by_all, by_any):
                for instance in self.members("instance"):
                    instance.is_serving |= instance.id in by_all
                    instance.is_cut_off = instance.id not in by_any
            case control.Drained(id):
                if member := self._member(id):
                    member.emptied.set()
            case control.Reported(events):
                self.bus.take(events)
            case control.Stranded(why):
                if member := self._member(peer):
                    member.stranded_because = why
            case control.Meet(id, notes):
                for unit in self.keepers:
                    if unit.members[0].spec.unit.id == id:
                        unit.notes |= notes
                        return unit.notes
            case control.Terminating():  # Ray also says SIGTERM to an actor that we are ending.
                for unit in self.keepers:
                    if any(member.id == peer and member.is_alive for member in unit.members):
                        self.drain(unit, f"{peer} got SIGTERM")
            case control.Listening(url):
                if member := self._member(peer):
                    member.is_serving, member.url = True, url
            case control.Arrived(request) if self._records:
                self._records.arrived(peer, request, time.monotonic())
            case control.Recorded(request, record) if self._records:
                self._records.ended(request, record)
            case _:
                return await self.admin(call)
        return None
