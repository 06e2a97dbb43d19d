"""Ray's calls that block, made fit for an event loop whose tasks may be cancelled."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable, Set
from contextlib import AsyncExitStack
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from kvferry.launcher.ray.nodes import Bundle, RayNode

log = logging.getLogger(__name__)

T = TypeVar("T")


def nodes() -> list[RayNode]:
    alive = (node for node in ray.nodes() if node["Alive"])
    return [
        RayNode(node["NodeID"], node["NodeManagerAddress"], node["Resources"]) for node in alive
    ]


def group(bundles: list[Bundle], barred: Set[str]) -> PlacementGroup:
    selectors = [{"ray.io/node-id": f"!in({','.join(barred)})"}] * len(bundles) if barred else None
    made: PlacementGroup = placement_group(bundles, bundle_label_selector=selectors)
    return made


def unique(name: str) -> str:
    """A killed actor keeps its name for a while."""
    return f"{name}.{secrets.token_hex(2)}"


async def made(
    make: Callable[[], T], end: Callable[[T], Awaitable[None]], undo: AsyncExitStack
) -> T:
    """`undo` ends it, even if this is cancelled while it is being made."""
    making = asyncio.ensure_future(asyncio.to_thread(make))

    async def unmake() -> None:
        await end(await making)

    undo.push_async_callback(unmake)
    return await asyncio.shield(making)


async def kill(actor: Any) -> None:
    await _clear(ray.kill, actor)


async def remove(group: PlacementGroup) -> None:
    await _clear(remove_placement_group, group)


async def _clear(call: Callable[[T], object], thing: T) -> None:
    try:
        await asyncio.to_thread(call, thing)
    except (RayError, OSError) as error:
        log.warning("Ray keeps %s until the server ends: %s", thing, error)
