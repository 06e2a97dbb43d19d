"""Placing processes on a Ray cluster: a unit in a placement group, and gateways node by node."""

import asyncio
import time
from collections.abc import Callable, Set
from contextlib import AsyncExitStack
from functools import cache
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from kvferry.gateway.config import GatewayConfig
from kvferry.launcher.local import LocalProcess
from kvferry.launcher.ray import api
from kvferry.launcher.ray.actor import RoleActor
from kvferry.launcher.ray.nodes import RayNode, bundle_of, describe_lack, emptiest
from kvferry.launcher.ray.process import Actor, cause_of
from kvferry.launcher.roles import ProcessSpec
from kvferry.rpc.addresses import is_loopback
from kvferry.supervisor.process import Location, Process

_PATIENCE_S = 2.0
_ACTOR_START_S = 120.0
_SUSPECT_S = 90.0
"""Ray takes a while to find that a node is cut off, and meanwhile would place on it."""


class RayRuntime:
    def __init__(self) -> None:
        self.host: str = ray.util.get_node_ip_address()
        self.gpus = int(ray.cluster_resources().get("GPU", 0))
        self.machines = len({node.address for node in api.nodes()})
        self._actor_class = ray.remote(RoleActor)
        self._placements: dict[str, tuple[str, str]] = {}
        """The role and the node of each actor, or where it is headed."""
        self._silent_at: dict[str, float] = {}
        self._parked: list[tuple[Location, PlacementGroup]] = []
        """Ray can't be told to avoid a GPU, so a cordoned one stays reserved, and empty."""

    async def locations(self) -> set[Location]:
        nodes = await asyncio.to_thread(api.nodes)
        return {Location(node.address, device) for node in nodes for device in (None, *node.gpus)}

    async def place(
        self, unit: list[ProcessSpec], cordons: Set[Location], on_waiting: Callable[[str], None]
    ) -> list[Process]:
        if unit[0].role == "scheduler":
            return [LocalProcess(unit[0])]
        try:
            if unit[0].role == "gateway":
                return await self._place_gateway(unit[0], cordons)
            actors = await self._place_unit(unit, cordons, on_waiting, only_emptiest=True)
            while not actors:
                actors = await self._place_unit(unit, cordons, on_waiting, only_emptiest=False)
            return actors
        except (RayError, ValueError) as error:
            raise OSError(f"Ray couldn't start it: {cause_of(error)}") from None

    async def lift(self, cordons: Set[Location]) -> None:
        lifted = [group for location, group in self._parked if location not in cordons]
        self._parked = [
            (location, group) for location, group in self._parked if location in cordons
        ]
        for group in lifted:
            await api.remove(group)

    async def _place_gateway(self, spec: ProcessSpec, cordons: Set[Location]) -> list[Process]:
        """The first stays on this node, whose address is announced. So do all on loopback."""
        assert isinstance(spec.config, GatewayConfig)
        nodes = await asyncio.to_thread(api.nodes)
        node = here = RayNode(ray.get_runtime_context().get_node_id(), self.host, {})
        async with AsyncExitStack() as undo:
            if spec.index and not is_loopback(spec.config.server.host):
                taken = [self.host, *self._taken("gateway")]  # The first may be restarting.
                node = emptiest(self._trusted(nodes, cordons), taken, [{}]) or here
                self._note_placement(spec, node.address, undo)
            there = NodeAffinitySchedulingStrategy(node.id, soft=False)
            options = {"num_cpus": 0, "scheduling_strategy": there}
            return self._begin(await self._create([spec], [options], undo), undo)

    async def _place_unit(
        self,
        unit: list[ProcessSpec],
        cordons: Set[Location],
        on_waiting: Callable[[str], None],
        *,
        only_emptiest: bool,
    ) -> list[Process]:
        """Returns no process if it has to be tried again, on any node."""
        bundles = [bundle_of(spec.assignment, spec.cluster) for spec in unit]
        nodes = await asyncio.to_thread(api.nodes)
        # Ray would move what is parked on a dead node to a healthy one.
        await self.lift(
            {location for location in cordons if location.node in {n.address for n in nodes}}
        )
        barred = cordoned = {node.id for node in nodes if node.is_closed_by(cordons)}
        closed: Location | None = None

        async def let_go(group: PlacementGroup) -> None:
            if closed and closed.device not in (None, "cpu") and closed in cordons:
                self._parked.append((closed, group))
            else:
                await api.remove(group)

        async with AsyncExitStack() as undo:
            trusted = self._trusted(nodes, cordons) if only_emptiest else []
            if best := emptiest(trusted, self._taken("instance"), bundles):
                barred = {node.id for node in nodes} - {best.id}
                for spec in unit:
                    self._note_placement(spec, best.address, undo)
            group = await api.made(lambda: api.group(bundles, barred), let_go, undo)
            ready = asyncio.ensure_future(await asyncio.to_thread(group.ready))
            undo.callback(ready.cancel)
            while not (await asyncio.wait([ready], timeout=_PATIENCE_S))[0]:
                nodes = await asyncio.to_thread(api.nodes)
                if best or cordoned != {node.id for node in nodes if node.is_closed_by(cordons)}:
                    return []
                on_waiting(describe_lack(bundles, nodes, cordons))
            options = [
                {
                    "num_cpus": bundle["CPU"],
                    "num_gpus": bundle.get("GPU", 0),
                    "scheduling_strategy": PlacementGroupSchedulingStrategy(group, rank),
                }
                for rank, bundle in enumerate(bundles)
            ]
            actors = await self._create(unit, options, undo)
            closed = next((c for c in cordons for a in actors if c.covers(a.node, a.devices)), None)
            for spec, actor in zip(unit, actors, strict=True):
                self._note_placement(spec, actor.node, undo)
            return [] if closed else self._begin(actors, undo)

    async def _create(
        self, unit: list[ProcessSpec], options: list[dict[str, Any]], undo: AsyncExitStack
    ) -> list[Actor]:
        handles = []
        for spec, own in zip(unit, options, strict=True):
            make = self._actor_class.options(name=api.unique(spec.id), **own).remote
            handles.append(await api.made(make, api.kill, undo))
        try:
            async with asyncio.timeout(_ACTOR_START_S):
                return [
                    Actor(spec, handle, await handle.info.remote())
                    for spec, handle in zip(unit, handles, strict=True)
                ]
        except TimeoutError:
            raise OSError(f"Ray started no process for it in {_ACTOR_START_S:g} s") from None

    def _begin(self, actors: list[Actor], undo: AsyncExitStack) -> list[Process]:
        """The end of any of them ends them all."""
        resources = undo.pop_all()
        kill = cache(lambda: asyncio.create_task(resources.aclose()))
        for actor in actors:
            actor.begin(kill, lambda node: self._silent_at.update({node: time.monotonic()}))
        return list(actors)

    def _note_placement(self, spec: ProcessSpec, node: str, undo: AsyncExitStack) -> None:
        self._placements[spec.id] = spec.role, node
        undo.callback(self._placements.pop, spec.id, None)

    def _taken(self, role: str) -> list[str]:
        return [node for its_role, node in self._placements.values() if its_role == role]

    def _trusted(self, nodes: list[RayNode], cordons: Set[Location]) -> list[RayNode]:
        since = time.monotonic() - _SUSPECT_S
        suspects = {node for node, at in self._silent_at.items() if at > since}
        answering = (node for node in nodes if node.id not in suspects or node.address == self.host)
        return [node for node in answering if not node.is_closed_by(cordons)]
