"""Changes the number of instances, for an operator or for the autoscaler."""

import asyncio
import time
from contextlib import suppress

from kvferry.engines.plan import DeviceAssignment, assign_added_upstream
from kvferry.engines.upstream_names import GONE_FROM_DNS, UpstreamNames
from kvferry.launcher.launcher import Launcher
from kvferry.protocol.admin import ScaleResult
from kvferry.protocol.errors import CallError, UsageError
from kvferry.rpc.addresses import LOOPBACK
from kvferry.scheduler.autoscaler import SAMPLE_S, Autoscaler
from kvferry.supervisor.units import UnitState

_MOST_ON_ONE_CPU = 64
"""A typing mistake mustn't start thousands of processes."""
_MOST_ON_RAY = 4096


class Scaler:
    def __init__(self, supervisor: Launcher) -> None:
        self._supervisor, self._controller = supervisor, supervisor.controller
        self._settings, self._plan = supervisor.config.settings, supervisor.config.plan
        self._sizes = self._settings.sizes(len(self._plan.assignments))

    async def autoscale(self) -> None:
        if not self._sizes.autoscales:
            return
        supervisor, controller = self._supervisor, self._controller
        autoscaler = Autoscaler(self._sizes, self._settings.size, self._settings.scheduling)
        await supervisor.until(lambda: controller.membership.has_been_ready)
        while True:
            await asyncio.sleep(SAMPLE_S)
            if await supervisor.update_loads():
                loads = supervisor.loads.of(supervisor.config.pool.model).pd_roles
                startup_s = controller.startup_s[supervisor.config.pool.model]
                if scale := autoscaler.decide(
                    loads, controller.num_instances, startup_s, time.monotonic()
                ):
                    with suppress(UsageError):  # A unit that is draining still has the devices.
                        self._scale(*scale)

    async def follow_upstreams(self, upstreams: UpstreamNames) -> None:
        """Adds and removes upstreams as these DNS names' addresses come and go."""
        supervisor = self._supervisor
        await supervisor.until(lambda: self._controller.membership.has_been_ready)
        wanted = set(upstreams.found)

        def upstream_of(unit: UnitState) -> str | None:
            return supervisor.engine_of(unit)[1]

        async def add(url: str) -> None:
            """An address may come back while its last unit is still draining."""
            units = self._controller.units
            retired = [u for u in units if u.role == "instance" and u.is_retired]
            for unit in [unit for unit in retired if upstream_of(unit) == url]:
                await supervisor.until_replaced(unit)
            if url in wanted:
                with suppress(UsageError):  # An operator has added it.
                    self.add_upstream(url, "its DNS name has a new address")
                supervisor.reconcile()

        async with asyncio.TaskGroup() as tasks:
            async for urls in upstreams.watch():
                for unit in self._controller.active_units:
                    if upstream_of(unit) in wanted - urls:
                        self._controller.drain(unit, GONE_FROM_DNS, time.monotonic(), restart=False)
                for url in sorted(urls - wanted):
                    tasks.create_task(add(url))
                wanted = urls
                supervisor.reconcile()

    def add_upstream(self, url: str, reason: str) -> UnitState:
        assignment = assign_added_upstream(self._plan, self._supervisor.taken_assignments(), url)
        return self._supervisor.add_unit([assignment], reason)

    async def scale_by_hand(self, instances: int) -> ScaleResult:
        await self._supervisor.update_loads()
        try:
            self._sizes.check(instances)
            return self._scale(instances, "an operator asked")
        except UsageError as error:
            raise CallError(400, str(error), param="instances") from None

    def _scale(self, instances: int, reason: str) -> ScaleResult:
        supervisor, size = self._supervisor, self._sizes.unit
        free = self._assign(max(0, instances - self._controller.num_instances), instances)
        held = {id: usage["blocks_held"] for id, usage in supervisor.loads.instances.items()}
        added, removed = self._controller.scale(
            instances, size, held, reason, time.monotonic(), supervisor.config.pool
        )
        for number, unit in enumerate(added):
            supervisor.assignments[unit] = free[number * size : (number + 1) * size]
            unit.is_upstream = bool(free[0].upstream)
        supervisor.reconcile()
        return ScaleResult(instances=instances, starting=_ids(added), draining=_ids(removed))

    def _assign(self, count: int, instances: int) -> list[DeviceAssignment]:
        free = self._plan.free_assignments(self._supervisor.taken_assignments())
        like = self._plan.assignments[0]
        if not (is_on_ray := self._settings.cluster.runtime == "ray"):
            cordons = self._supervisor.cordons
            free = [s for s in free if not any(c.covers(LOOPBACK, s.devices) for c in cordons)]
        if count <= len(free):
            return free[:count]
        most = max(self._sizes.most, _MOST_ON_RAY if is_on_ray else _MOST_ON_ONE_CPU)
        if like.upstream:
            why = "kvferry doesn't start upstreams. Start one, and give it to `kvferry add`."
        elif like.gpus and not is_on_ray:
            why = f"This machine's GPUs have room for {len(free)} more just now."
        elif instances > most:
            why = f"Past {most}, the server has to be started with --max-instances."
        else:
            return free + [like] * (count - len(free))
        raise UsageError(f"Can't scale to {instances}. {why}")


def _ids(units: list[UnitState]) -> list[str]:
    return [member.id for unit in units for member in unit.members]
