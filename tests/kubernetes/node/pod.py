"""One pod's life, as a kubelet leads it: start, probes, restarts, SIGTERM and the grace period."""

import asyncio
import signal
from contextlib import suppress
from datetime import UTC, datetime

import aiohttp
import psutil

from tests.kubernetes.control_plane import TOOLS
from tests.kubernetes.node.container import Container
from tests.kubernetes.node.network import pod_network

_RESTART_S = 1


class PodRunner:
    """It appends the container's output to logs/NAME, and its exit codes to exits/NAME."""

    def __init__(self, api, folder, pod):
        self._api, self._folder, self._pod = api, folder, pod
        self._name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
        self._path = f"/api/v1/namespaces/{namespace}/pods/{self._name}"
        self.container = Container(api, folder, pod)
        self._grace_s = pod["spec"]["terminationGracePeriodSeconds"]
        self._is_deleted = asyncio.Event()

    def delete(self, grace_s):
        self._grace_s = grace_s
        self._is_deleted.set()

    async def run(self):
        async with pod_network() as (self._address, enter):
            self._pod["status"]["podIP"] = self._address
            while not self._is_deleted.is_set():
                await self._report(is_ready=False)
                code = await self._run_container(enter)
                was_asked = self._is_deleted.is_set()
                with (self._folder / "exits" / self._name).open("a") as exits:
                    exits.write(f"{code}\n" if was_asked else f"{code}, unasked\n")
                await self._report(is_ready=False)
                await asyncio.sleep(0 if was_asked else _RESTART_S)
        await self._api.call("DELETE", self._path, {"gracePeriodSeconds": 0})

    async def _run_container(self, enter):
        arguments, environment = await self.container.command()
        variables = [f"{name}={value}" for name, value in environment.items()]
        with (self._folder / "logs" / self._name).open("ab") as log:
            process = await asyncio.create_subprocess_exec(
                *(*enter, "env", "-i", *variables, TOOLS / "bin/bwrap", *arguments),
                stdout=log,
                stderr=log,
            )
        async with asyncio.TaskGroup() as group:
            started = asyncio.Event()
            readiness = group.create_task(self._follow_readiness(started))
            endings = process.wait(), self._is_deleted.wait(), self._until_unhealthy(started)
            tasks = [group.create_task(ending) for ending in endings]
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in tasks:
                task.cancel()
            try:
                await asyncio.wait_for(_terminate(process), self._grace_s)
            except TimeoutError:
                process.kill()
            readiness.cancel()
        return await process.wait()

    async def _until_unhealthy(self, started):
        if await anext(self._verdicts("startupProbe")):
            started.set()
            async for is_alive in self._verdicts("livenessProbe"):
                if not is_alive:
                    return

    async def _follow_readiness(self, started):
        await started.wait()
        was_ready = False
        async for is_ready in self._verdicts("readinessProbe"):
            if is_ready != was_ready:
                await self._report(was_ready := is_ready)

    async def _verdicts(self, name):
        """True at each success, and False at each failure from the threshold on."""
        probe, failures = self.container.spec[name], 0
        while True:
            failures = 0 if await self._passes(probe) else failures + 1
            if not 0 < failures < probe["failureThreshold"]:
                yield not failures
            await asyncio.sleep(probe["periodSeconds"])

    async def _passes(self, probe):
        action = probe.get("httpGet") or probe["tcpSocket"]
        ports = {port["name"]: port["containerPort"] for port in self.container.spec["ports"]}
        port = ports[action["port"]]
        with suppress(OSError, aiohttp.ClientError):
            async with asyncio.timeout(probe["timeoutSeconds"]):
                if "path" not in action:
                    _, writer = await asyncio.open_connection(self._address, port)
                    writer.close()
                    return True
                url = f"{action['scheme'].lower()}://{self._address}:{port}{action['path']}"
                async with aiohttp.request("GET", url) as response:
                    return response.ok
        return False

    async def _report(self, is_ready):
        now = datetime.now(UTC).isoformat(timespec="seconds")
        conditions = [
            {"type": kind, "status": str(is_ready), "lastTransitionTime": now}
            for kind in ("ContainersReady", "Ready")
        ]
        status = {
            "phase": "Running",
            "podIP": self._address,
            "podIPs": [{"ip": self._address}],
            "conditions": conditions,
        }
        await self._api.call("PATCH", f"{self._path}/status", {"status": status})


async def _terminate(process):
    """SIGTERM goes to the container's own command, once bubblewrap has started it."""
    while process.returncode is None:
        with suppress(psutil.NoSuchProcess):
            descendants = psutil.Process(process.pid).children(recursive=True)
            if command := next((one for one in descendants if one.name() != "bwrap"), None):
                command.send_signal(signal.SIGTERM)
                break
        await asyncio.sleep(0.05)
    await process.wait()
