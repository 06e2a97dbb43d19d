"""Placing processes on a Ray cluster: a unit in a placement group, and gateways node by node."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Set
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from kvferry.runtime.launch import Launch
from kvferry.runtime.local import Child
from kvferry.runtime.process import Process, Spot
from kvferry.runtime.ray.actor import RoleActor
from kvferry.runtime.ray.process import Actor, cause_of

T = TypeVar("T")

_PATIENCE_S = 2.0
_SUSPECT_S = 90.0


class RayRuntime:
    def __init__(self) -> None:
        self.host: str = ray.util.get_node_ip_address()
        self.gpus = int(ray.cluster_resources().get("GPU", 0))
        self.machines = len({node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]})
        self._actor_class = ray.remote(RoleActor)
        self._gateways = Counter[str]()
        self._silent_at: dict[str, float] = {}
        self._parked: list[tuple[Spot, PlacementGroup]] = []
        """Ray can't be told to avoid a device, so a cordoned one stays reserved, and empty."""

    async def spots(self) -> set[Spot]:
        return {
            Spot(node["NodeManagerAddress"], device)
            for node in await _nodes()
            for device in (
                None,
                *(f"cuda:{n}" for n in range(int(node["Resources"].get("GPU", 0)))),
            )
        }

    async def place(
        self, unit: list[Launch], cordons: Set[Spot], wait_for: Callable[[str], None]
    ) -> list[Process]:
        match unit[0].role:
            case "scheduler":
                return [Child(unit[0])]
            case "gateway":
                return [await self._place_gateway(unit[0], cordons)]
        actors = await self._place_unit(unit, cordons, wait_for, self._suspects())
        while not actors:
            actors = await self._place_unit(unit, cordons, wait_for, set())
        return actors

    async def lift(self, cordons: Set[Spot]) -> None:
        lifted = [group for spot, group in self._parked if spot not in cordons]
        self._parked = [(spot, group) for spot, group in self._parked if spot in cordons]
        for group in lifted:
            await _remove(group)

    async def _place_gateway(self, launch: Launch, cordons: Set[Spot]) -> Process:
        """The first stays on this node, whose address is announced."""
        ids = {node["NodeManagerAddress"]: node["NodeID"] for node in await _nodes()}
        avoided = cordons | self._suspects()
        others = [node for node in ids if launch.index and Spot(node) not in avoided]
        # This node's count includes the first gateway, even while that is being replaced.
        node = min([*others, self.host], key=lambda n: self._gateways[n] + (n == self.host))
        async with AsyncExitStack() as undo:
            if launch.index:
                self._gateways.update([node])
                undo.callback(self._gateways.subtract, [node])
            there = NodeAffinitySchedulingStrategy(ids[node], soft=False)
            options = {"num_cpus": 0, "scheduling_strategy": there}
            actors = await self._create([launch], [options], undo)
            return self._begin(actors, undo)[0]

    async def _place_unit(
        self,
        unit: list[Launch],
        cordons: Set[Spot],
        wait_for: Callable[[str], None],
        avoided: Set[Spot],
    ) -> list[Process]:
        """Returns none if the nodes to keep off have changed, or a cordon came in the way."""
        bundles, barred = [_bundle(launch) for launch in unit], await _ids(cordons | avoided)
        selectors = [{"ray.io/node-id": f"!in({','.join(barred)})"}] * len(unit) if barred else None
        closed: Spot | None = None

        async def let_go(group: PlacementGroup) -> None:
            if closed and closed.device and closed in cordons:
                self._parked.append((closed, group))
            else:
                await _remove(group)

        async with AsyncExitStack() as undo:
            make = partial(placement_group, bundles, bundle_label_selector=selectors)
            group = await _made(make, let_go, undo)
            ready = asyncio.ensure_future(await asyncio.to_thread(group.ready))
            undo.callback(ready.cancel)
            while not (await asyncio.wait([ready], timeout=_PATIENCE_S))[0]:
                if barred != await _ids(cordons):
                    return []
                wait_for(_lack(bundles, await _nodes(), cordons))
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
            return [] if closed else self._begin(actors, undo)

    async def _create(
        self, unit: list[Launch], options: list[dict[str, Any]], undo: AsyncExitStack
    ) -> list[Actor]:
        handles = []
        for launch, own in zip(unit, options, strict=True):
            make = self._actor_class.options(name=launch.id, **own).remote
            handles.append(await _made(make, _kill, undo))
        try:
            return [
                Actor(launch, handle, await handle.whereabouts.remote())
                for launch, handle in zip(unit, handles, strict=True)
            ]
        except RayError as error:
            raise OSError(f"Ray couldn't start it: {cause_of(error)}") from None

    def _begin(self, actors: list[Actor], undo: AsyncExitStack) -> list[Process]:
        """The end of any of them ends them all."""
        kill = undo.pop_all().aclose
        for actor in actors:
            actor.begin(kill, self._note_silence)
        return list(actors)

    def _note_silence(self, node: str) -> None:
        self._silent_at[node] = time.monotonic()

    def _suspects(self) -> set[Spot]:
        """Ray takes a while to find that a node is cut off, and meanwhile would place on it."""
        since = time.monotonic() - _SUSPECT_S
        return {Spot(node) for node, at in self._silent_at.items() if at > since} - {
            Spot(self.host)
        }


async def _made(
    make: Callable[[], T], end: Callable[[T], Awaitable[None]], undo: AsyncExitStack
) -> T:
    """Ray's calls block. What one makes is undone, even if we are cancelled meanwhile."""
    making = asyncio.ensure_future(asyncio.to_thread(make))

    async def unmake() -> None:
        await end(await making)

    undo.push_async_callback(unmake)
    return await asyncio.shield(making)


def _bundle(launch: Launch) -> dict[str, float]:
    cluster, seat = launch.settings.cluster, launch.seat
    own_gpus = 1 / seat.sharers if seat.gpus == 1 else seat.gpus
    gpus = cluster.gpus_per_instance or own_gpus
    # A Ray that we start has the cores of this machine, which its instances share among them.
    cpus = cluster.cpus_per_instance or (1 if cluster.ray_address else 0.01)
    return {"CPU": cpus, **({"GPU": int(gpus * 10_000) / 10_000} if gpus else {})}


def _lack(bundles: list[dict[str, float]], nodes: list[dict[str, Any]], cordons: Set[Spot]) -> str:
    needs = " and ".join(f"{amount:g} {name}" for name, amount in bundles[0].items())
    totals = (sum(node["Resources"].get(name, 0) for node in nodes) for name in bundles[0])
    has = " and ".join(f"{n:g} {name}" for n, name in zip(totals, bundles[0], strict=True))
    each = f" for each of its unit's {len(bundles)}" if len(bundles) > 1 else ""
    closed = f", and {', '.join(sorted(map(str, cordons)))} cordoned" if cordons else ""
    return f"no node has {needs} free{each}; the Ray cluster has {has} in all{closed}"


async def _nodes() -> list[dict[str, Any]]:
    return [node for node in await asyncio.to_thread(ray.nodes) if node["Alive"]]


async def _ids(spots: Set[Spot]) -> list[str]:
    return sorted(n["NodeID"] for n in await _nodes() if Spot(n["NodeManagerAddress"]) in spots)


async def _kill(handle: Any) -> None:
    await asyncio.to_thread(ray.kill, handle)


async def _remove(group: PlacementGroup) -> None:
    await asyncio.to_thread(remove_placement_group, group)
