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

from kvferry.protocol.addresses import is_loopback
from kvferry.runtime.launch import Launch
from kvferry.runtime.local import Child
from kvferry.runtime.process import Process, Spot
from kvferry.runtime.ray import api
from kvferry.runtime.ray.actor import RoleActor
from kvferry.runtime.ray.nodes import Node, bundle_of, describe_lack, emptiest
from kvferry.runtime.ray.process import Actor, cause_of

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
        self._homes: dict[str, tuple[str, str]] = {}
        """The role and the node of each actor, or where it is headed."""
        self._silent_at: dict[str, float] = {}
        self._parked: list[tuple[Spot, PlacementGroup]] = []
        """Ray can't be told to avoid a GPU, so a cordoned one stays reserved, and empty."""

    async def spots(self) -> set[Spot]:
        nodes = await asyncio.to_thread(api.nodes)
        return {Spot(node.address, device) for node in nodes for device in (None, *node.gpus)}

    async def place(
        self, unit: list[Launch], cordons: Set[Spot], wait_for: Callable[[str], None]
    ) -> list[Process]:
        if unit[0].role == "scheduler":
            return [Child(unit[0])]
        try:
            if unit[0].role == "gateway":
                return await self._place_gateway(unit[0], cordons)
            actors = await self._place_unit(unit, cordons, wait_for, is_choosy=True)
            while not actors:
                actors = await self._place_unit(unit, cordons, wait_for, is_choosy=False)
            return actors
        except (RayError, ValueError) as error:
            raise OSError(f"Ray couldn't start it: {cause_of(error)}") from None

    async def lift(self, cordons: Set[Spot]) -> None:
        lifted = [group for spot, group in self._parked if spot not in cordons]
        self._parked = [(spot, group) for spot, group in self._parked if spot in cordons]
        for group in lifted:
            await api.remove(group)

    async def _place_gateway(self, launch: Launch, cordons: Set[Spot]) -> list[Process]:
        """The first stays on this node, whose address is announced. So do all on loopback."""
        nodes = await asyncio.to_thread(api.nodes)
        node = here = Node(ray.get_runtime_context().get_node_id(), self.host, {})
        async with AsyncExitStack() as undo:
            if launch.index and not is_loopback(launch.settings.server.host):
                taken = [self.host, *self._taken("gateway")]  # The first may be between two lives.
                node = emptiest(self._trusted(nodes, cordons), taken, [{}]) or here
                self._note_home(launch, node.address, undo)
            there = NodeAffinitySchedulingStrategy(node.id, soft=False)
            options = {"num_cpus": 0, "scheduling_strategy": there}
            return self._begin(await self._create([launch], [options], undo), undo)

    async def _place_unit(
        self,
        unit: list[Launch],
        cordons: Set[Spot],
        wait_for: Callable[[str], None],
        *,
        is_choosy: bool,
    ) -> list[Process]:
        """If `is_choosy`, only on the emptiest node. Returns none if it has to be tried anew."""
        bundles, nodes = list(map(bundle_of, unit)), await asyncio.to_thread(api.nodes)
        # Ray would move what is parked on a dead node to a healthy one.
        await self.lift({spot for spot in cordons if spot.node in {n.address for n in nodes}})
        barred = cordoned = {node.id for node in nodes if node.is_closed_by(cordons)}
        closed: Spot | None = None

        async def let_go(group: PlacementGroup) -> None:
            if closed and closed.device not in (None, "cpu") and closed in cordons:
                self._parked.append((closed, group))
            else:
                await api.remove(group)

        async with AsyncExitStack() as undo:
            trusted = self._trusted(nodes, cordons) if is_choosy else []
            if best := emptiest(trusted, self._taken("instance"), bundles):
                barred = {node.id for node in nodes} - {best.id}
                for launch in unit:
                    self._note_home(launch, best.address, undo)
            group = await api.made(lambda: api.group(bundles, barred), let_go, undo)
            ready = asyncio.ensure_future(await asyncio.to_thread(group.ready))
            undo.callback(ready.cancel)
            while not (await asyncio.wait([ready], timeout=_PATIENCE_S))[0]:
                nodes = await asyncio.to_thread(api.nodes)
                if best or cordoned != {node.id for node in nodes if node.is_closed_by(cordons)}:
                    return []
                wait_for(describe_lack(bundles, nodes, cordons))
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
            for launch, actor in zip(unit, actors, strict=True):
                self._note_home(launch, actor.node, undo)
            return [] if closed else self._begin(actors, undo)

    async def _create(
        self, unit: list[Launch], options: list[dict[str, Any]], undo: AsyncExitStack
    ) -> list[Actor]:
        handles = []
        for launch, own in zip(unit, options, strict=True):
            make = self._actor_class.options(name=api.unique(launch.id), **own).remote
            handles.append(await api.made(make, api.kill, undo))
        try:
            async with asyncio.timeout(_ACTOR_START_S):
                return [
                    Actor(launch, handle, await handle.whereabouts.remote())
                    for launch, handle in zip(unit, handles, strict=True)
                ]
        except TimeoutError:
            raise OSError(f"Ray started no process for it in {_ACTOR_START_S:g} s") from None

    def _begin(self, actors: list[Actor], undo: AsyncExitStack) -> list[Process]:
        """The end of any of them ends them all."""
        belongings = undo.pop_all()
        kill = cache(lambda: asyncio.create_task(belongings.aclose()))
        for actor in actors:
            actor.begin(kill, lambda node: self._silent_at.update({node: time.monotonic()}))
        return list(actors)

    def _note_home(self, launch: Launch, node: str, undo: AsyncExitStack) -> None:
        self._homes[launch.id] = launch.role, node
        undo.callback(self._homes.pop, launch.id, None)

    def _taken(self, role: str) -> list[str]:
        return [node for its_role, node in self._homes.values() if its_role == role]

    def _trusted(self, nodes: list[Node], cordons: Set[Spot]) -> list[Node]:
        since = time.monotonic() - _SUSPECT_S
        suspects = {node for node, at in self._silent_at.items() if at > since}
        answering = (node for node in nodes if node.id not in suspects or node.address == self.host)
        return [node for node in answering if not node.is_closed_by(cordons)]
