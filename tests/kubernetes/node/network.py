"""A network namespace for each pod, on one bridge."""

import asyncio
from contextlib import asynccontextmanager
from ipaddress import ip_address
from itertools import count

from tests.kubernetes.control_plane import NODE_ADDRESS, SERVICE_RANGE

_numbers = count(1)


async def _ip(*commands, within=()):
    process = await asyncio.create_subprocess_exec(
        *within, "ip", "-batch", "-", stdin=asyncio.subprocess.PIPE
    )
    await process.communicate("\n".join(commands).encode())
    assert process.returncode == 0, commands


async def make_bridge():
    # A bridge would otherwise change its hardware address as pods come and go.
    await _ip(
        "link add name pods address 02:00:00:00:00:01 type bridge",
        f"address add {NODE_ADDRESS}/16 dev pods",
        "link set pods up",
        f"route add local {SERVICE_RANGE} dev lo",
    )


@asynccontextmanager
async def pod_network():
    """Yields the pod's address, and the start of a command that runs in its network."""
    number, pipe = next(_numbers), asyncio.subprocess.PIPE
    holder = await asyncio.create_subprocess_exec(
        "unshare", "--net", "sh", "-c", "echo; exec cat", stdin=pipe, stdout=pipe
    )
    await holder.stdout.readline()
    address, enter = ip_address(NODE_ADDRESS) + number, ("nsenter", f"-t{holder.pid}", "--net")
    await _ip(
        f"link add name pod{number} type veth peer name eth0 netns {holder.pid}",
        f"link set pod{number} master pods up",
    )
    await _ip(
        "link set lo up",
        f"address add {address}/16 dev eth0",
        "link set eth0 up",
        f"route add default via {NODE_ADDRESS}",
        within=enter,
    )
    try:
        yield str(address), enter
    finally:
        holder.stdin.close()
        await holder.wait()
