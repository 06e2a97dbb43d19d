"""What a unit needs, and which node suits it."""

from collections.abc import Set
from typing import NamedTuple

from kvferry.engines.plan import DeviceAssignment
from kvferry.launcher.settings import RuntimeSettings
from kvferry.supervisor.process import Location

Bundle = dict[str, float]


class ActorInfo(NamedTuple):
    node_id: str
    address: str
    pid: int
    gpus: list[str]


class RayNode(NamedTuple):
    id: str
    address: str
    resources: Bundle

    @property
    def gpus(self) -> list[str]:
        return [f"cuda:{index}" for index in range(int(self.resources.get("GPU", 0)))]

    def is_closed_by(self, cordons: Set[Location]) -> bool:
        return any(location.covers(self.address, ["cpu"]) for location in cordons)

    def holds(self, bundle: Bundle, count: int) -> bool:
        return all(self.resources.get(name, 0) >= count * n for name, n in bundle.items())


def bundle_of(assignment: DeviceAssignment, cluster: RuntimeSettings) -> Bundle:
    gpus = cluster.gpus_per_instance or (
        1 / assignment.sharers if assignment.gpus == 1 else assignment.gpus
    )
    # A Ray that we start has the cores of this machine, which its instances share among them.
    cpus = cluster.cpus_per_instance or (1 if cluster.ray_address else 0.01)
    return {"CPU": cpus, **({"GPU": int(gpus * 10_000) / 10_000} if gpus else {})}


def emptiest(nodes: list[RayNode], taken: list[str], bundles: list[Bundle]) -> RayNode | None:
    """Of those that could take the bundles besides ours. Ray itself spreads only by chance."""
    able = (n for n in nodes if n.holds(bundles[0], taken.count(n.address) + len(bundles)))
    return min(able, key=lambda node: taken.count(node.address), default=None)


def describe_lack(bundles: list[Bundle], nodes: list[RayNode], cordons: Set[Location]) -> str:
    needs = " and ".join(f"{amount:g} {name}" for name, amount in bundles[0].items())
    totals = ((sum(node.resources.get(name, 0) for node in nodes), name) for name in bundles[0])
    has = " and ".join(f"{amount:g} {name}" for amount, name in totals)
    lack = f"no node has {needs} free"
    if len(bundles) > 1:
        lack = f"its unit needs {len(bundles)} times {needs} at once"
    closed = f", and {', '.join(sorted(map(str, cordons)))} cordoned" if cordons else ""
    return f"{lack}; the Ray cluster has {has} in all{closed}"
