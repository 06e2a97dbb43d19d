"""Stands in for a node: it runs the pods that the real scheduler binds to it."""

import asyncio
import sys
from pathlib import Path

from tests.kubernetes.node.api import Api
from tests.kubernetes.node.network import make_bridge
from tests.kubernetes.node.pod import PodRunner
from tests.kubernetes.node.services import Services

NODE = "stand-in"
NAMESPACE = "serving"
GPUS = 4
"""They are only counted. With as many instances, a rollout has no spare one."""


async def main(folder):
    api = Api(folder)
    for name in ("exits", "logs", "names"):
        (folder / name).mkdir()
    await make_bridge()
    capacity = {"cpu": "64", "memory": "1Ti", "pods": "110", "nvidia.com/gpu": str(GPUS)}
    node = {
        "metadata": {"name": NODE, "labels": {"kubernetes.io/hostname": NODE}},
        "status": {"capacity": capacity, "conditions": [{"type": "Ready", "status": "True"}]},
    }
    await api.call("POST", "/api/v1/nodes", node)
    services, runners = Services(api, NAMESPACE, folder / "names" / "hosts"), {}
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(services.follow_services())
        tasks.create_task(services.follow_endpoints())
        tasks.create_task(_follow_secrets(api, runners))
        async for pods in api.watch(f"/api/v1/namespaces/{NAMESPACE}/pods"):
            for uid, pod in pods.items():
                if uid not in runners and pod["spec"].get("nodeName") == NODE:
                    runners[uid] = PodRunner(api, folder, pod)
                    tasks.create_task(runners[uid].run())
                if uid in runners and "deletionTimestamp" in pod["metadata"]:
                    runners[uid].delete(pod["metadata"]["deletionGracePeriodSeconds"])


async def _follow_secrets(api, runners):
    """A real kubelet takes up to a minute or two."""
    async for _ in api.watch(f"/api/v1/namespaces/{NAMESPACE}/secrets?fieldSelector=type=Opaque"):
        for runner in list(runners.values()):
            await runner.container.write_secrets()


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
