"""Injecting faults into every role, and bringing each process back."""

import asyncio
import logging
import math
import signal
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

from kvferry.bench.soak.client import AdminCallError
from kvferry.bench.soak.cluster import POLL_S, Injection, SoakedCluster
from kvferry.bench.soak.plan import MemberStatus
from kvferry.bench.soak.settings import LoadSettings
from kvferry.bench.soak.standalone import plan
from kvferry.bench.soak.standalone.balancer import Balancer
from kvferry.bench.soak.standalone.plan import RoleFault, RoleFaultKind, Target
from kvferry.bench.soak.standalone.roles import SoakedRole, SoakedRoles
from kvferry.bench.soak.verdict import members_of, unhealed

log = logging.getLogger(__name__)

_UNSPARED_SHARE = 1 / 3
"""After this share of the time, one process of each role lives on, and warms up until the rest."""
_LIVENESS_S = 8.0
"""A process that stays frozen is killed after this long, as by a liveness probe."""
_NOTICE_S = 0.5
"""A gateway that has turned unready still gets requests for this long."""


class StandaloneCluster(SoakedCluster[RoleFault]):
    warm_up_share = 1 / 2

    def __init__(self, roles: SoakedRoles) -> None:
        self._balancer = Balancer([gateway.client for gateway in roles.gateways])
        super().__init__(self._balancer, roles.gateways[0].client, 1)
        self._roles = roles
        self._hit = set[SoakedRole]()
        self._spares_from = math.inf
        self._counted = defaultdict[int, Counter[tuple[str, ...]]](Counter)
        """The highest metrics seen of each pid, since they end with their process."""

    async def note_deaths(self) -> None:
        for role in set(self._roles.all) - self._hit:
            role.check_alive()

    async def begin_rest(self) -> None:
        """Each fault has brought its own processes back."""

    async def unhealed(self) -> list[str]:
        await self.note_deaths()
        left = []
        for _ in self._roles.gateways:  # They take turns.
            status = await self.client.get("instances")
            listed = {member["pid"] for member in members_of(status)}
            left += unhealed(status, set())
            left += [f"{r.name} hasn't joined" for r in self._roles.all if r.pid not in listed]
        return left

    def judged(self, status: dict[str, Any]) -> dict[int, str]:
        """The others may have started just before the first rest, and not be warm."""
        ids, roles = {member["pid"]: member["id"] for member in members_of(status)}, self._roles
        spared = {
            status["scheduler"]["pid"]: "scheduler",
            roles.gateways[0].pid: "gateway",
            roles.instances[0].pid: "instance",
        }
        names = {pid: f"{role} {ids.get(pid)}" for pid, role in spared.items()}
        self.found.spared = self.found.spared or list(names.values())
        return names

    def pids(self) -> set[int]:
        return {pid for role in self._roles.all for pid in role.pids()}

    async def metrics(self) -> Counter[tuple[str, ...]]:
        for role in self._roles.all:
            await self._count(role)
        return sum(self._counted.values(), Counter())

    def thaw_all(self) -> None:
        for role in self._hit:
            role.send_signal(signal.SIGCONT)

    async def shut_down(self) -> int:
        for role in self._roles.all:
            role.send_signal(signal.SIGTERM)
        # One that has never been ready has no known pid, and is stopped with the soak.
        return max([await role.until_ended() for role in self._roles.all if role.pid])

    def _faults(self, load: LoadSettings, part: int) -> Iterator[RoleFault]:
        if not part:
            self._spares_from = time.monotonic() + load.duration_s * _UNSPARED_SHARE
        return plan.faults(load.seed, part, load.fault_gap_s)

    async def _await_target(self, fault: RoleFault, until: float) -> Injection | None:
        roles = self._roles
        while time.monotonic() < until:
            status = await self.client.get("instances")
            unhit = {role.pid: role for role in roles.all if role not in self._hit}
            spared = roles.gateways[0].pid, roles.instances[0].pid
            spares = time.monotonic() > self._spares_from
            now = plan.Situation(status, unhit.keys(), len(roles.gateways), *spared, spares)
            if hits := plan.hits(fault, now):
                kinds = {unhit[member["pid"]]: kind for member, kind in hits}
                self._hit.update(kinds)
                return self._apply(fault, kinds, hits[0][0])
            await asyncio.sleep(POLL_S)
        return None

    async def _apply(
        self, fault: RoleFault, kinds: dict[SoakedRole, RoleFaultKind], first: MemberStatus
    ) -> None:
        for role in kinds:
            await self._count(role)
        what = ", ".join(dict.fromkeys(kinds.values()))
        log.debug("Fault: %s of %s", what, ", ".join(role.name for role in kinds))
        is_done = True
        if RoleFaultKind.RESTART_ALL in kinds.values():
            is_done = await self.client.post("restart", {})
        elif RoleFaultKind.RESTART in kinds.values():
            is_done = await self.client.post(f"instances/{first['id']}/drain", {"restart": True})
        else:
            async with asyncio.TaskGroup() as group:
                for role, kind in kinds.items():
                    group.create_task(self._signal(role, kind, fault))
        for role in kinds:
            await role.until_ready()
        self._hit.difference_update(kinds)
        if is_done:
            self.found.faults[f"{fault.target}: {what}"] += 1

    async def _signal(self, role: SoakedRole, kind: RoleFaultKind, fault: RoleFault) -> None:
        with ExitStack() as stack:
            if fault.target is not Target.INSTANCE:
                stack.enter_context(self._balancer.admin_outage())
            is_gentle = kind is RoleFaultKind.TERMINATE
            if is_gentle:
                role.send_signal(signal.SIGTERM)
            if fault.target is Target.GATEWAY:
                if is_gentle:
                    await role.until_ready(False)
                    await asyncio.sleep(_NOTICE_S)
                stack.enter_context(self._balancer.without(role.client, is_lost=not is_gentle))
            match kind:
                case RoleFaultKind.TERMINATE:
                    await role.restart_once_ended()
                case RoleFaultKind.KILL:
                    await role.kill_and_restart()
                case RoleFaultKind.FREEZE:
                    role.send_signal(signal.SIGSTOP)
                    await asyncio.sleep(_LIVENESS_S)
                    await role.kill_and_restart()
                case RoleFaultKind.THAW:
                    role.send_signal(signal.SIGSTOP)
                    await asyncio.sleep(fault.frozen_s)
                    role.send_signal(signal.SIGCONT)
            await role.until_ready()

    async def _count(self, role: SoakedRole) -> None:
        if role not in self._roles.schedulers:
            with suppress(AdminCallError):  # It may be starting again with its unit.
                self._counted[role.pid] |= await role.client.metrics()
