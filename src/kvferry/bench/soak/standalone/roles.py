"""The roles' processes, each of which starts again on its own port."""

import asyncio
import json
import secrets
import shutil
import signal
import sys
from collections import deque
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from kvferry.bench.processes import children_of, descendants_of
from kvferry.bench.servers import free_port
from kvferry.bench.soak.client import SoakClient
from kvferry.bench.soak.cluster import POLL_S, signal_descendant
from kvferry.bench.soak.plan import UNITS
from kvferry.bench.soak.servers import BLOCKS, PROFILE, Footprint, environment_with
from kvferry.bench.soak.settings import ClusterSettings
from kvferry.cli.api_client import FAILURES, ApiClient
from kvferry.cli.own_cluster import SMALL_MODEL
from kvferry.processes import start_command
from kvferry.protocol.errors import CommandError
from kvferry.rpc.addresses import LOOPBACK

_SCHEDULERS = 2
_LEAST_GATEWAYS = 2
_SHUTDOWN_DELAY_S = 3
_LIMIT_S = 120.0
"""For a process to become ready, or to end."""
_LINES_QUOTED = 3


class SoakedRole:
    """It runs under a watchdog, which still ends it after it has replaced itself by `exec`."""

    def __init__(self, name: str, command: list[str], api: ApiClient, footprint: Footprint) -> None:
        self.name = name
        self.client = SoakClient(api)
        self.pid = 0
        self._command, self._api = command, api
        self._temporary = footprint.temporary / name
        self._log = footprint.logs / f"{name}.log"
        self._last_lines = deque[str](maxlen=_LINES_QUOTED)
        self._launch()

    def pids(self) -> set[int]:
        return descendants_of(self._watchdog.pid)

    def send_signal(self, number: signal.Signals) -> None:
        signal_descendant(self._watchdog.pid, self.pid, number)

    def check_alive(self) -> None:
        if self._watchdog.exit_code is not None:
            raise self._failure(f"ended by itself, as {self._watchdog.ending}")

    async def until_ready(self, wanted: bool = True) -> None:
        try:
            async with asyncio.timeout(_LIMIT_S):
                while await self._is_ready() != wanted:
                    self.check_alive()
                    await asyncio.sleep(POLL_S)
        except TimeoutError:
            state = "ready" if wanted else "unready"
            raise self._failure(f"wasn't {state} within {_LIMIT_S:g} s") from None
        if not self.pid:
            (self.pid,) = children_of(self._watchdog.pid)

    async def until_ended(self) -> int:
        """After SIGTERM. Its folder stays if it has left anything in it."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._watchdog.wait(), _LIMIT_S)
        await self.stop()
        with suppress(OSError):
            self._temporary.rmdir()
        return await self._watchdog.wait()

    async def restart_once_ended(self) -> None:
        if code := await self.until_ended():
            raise self._failure(f"exited with code {code} after SIGTERM")
        self._launch()

    async def kill_and_restart(self) -> None:
        """Its files go with it, as a container's do."""
        await self.stop()
        shutil.rmtree(self._temporary)
        self._launch()

    async def stop(self) -> None:
        self.send_signal(signal.SIGKILL)
        await self._watchdog.stop()

    def _launch(self) -> None:
        self._temporary.mkdir(exist_ok=True)
        self.pid = 0
        self._watchdog = start_command(
            *(sys.executable, "-P", "-m", "kvferry", *self._command),
            environment=environment_with(str(self._temporary)),
            on_line=self._on_line,
        )

    def _on_line(self, line: str) -> None:
        self._last_lines.append(line)
        with self._log.open("a") as log:
            print(line, file=log)

    async def _is_ready(self) -> bool:
        with suppress(*FAILURES):
            return bool(await self._api.read("/ready"))
        return False

    def _failure(self, what: str) -> CommandError:
        return CommandError(f"{self.name} {what}. Its last lines: {' | '.join(self._last_lines)}")


@dataclass(frozen=True)
class SoakedRoles:
    schedulers: list[SoakedRole]
    gateways: list[SoakedRole]
    instances: list[SoakedRole]

    @property
    def all(self) -> list[SoakedRole]:
        return [*self.schedulers, *self.gateways, *self.instances]


@asynccontextmanager
async def soaked_roles(
    cluster: ClusterSettings, footprint: Footprint, folder: Path
) -> AsyncIterator[SoakedRoles]:
    (secret := folder / "secret").touch(0o600)
    secret.write_text(secrets.token_hex(32))
    (profile := folder / "profile.yaml").write_text(json.dumps(PROFILE))
    footprint.logs.mkdir()
    gateways, instances = max(_LEAST_GATEWAYS, cluster.gateways), UNITS * cluster.unit_size
    ports = set[int]()
    while len(ports) < _SCHEDULERS + gateways + instances:
        ports.add(free_port())

    async with AsyncExitStack() as stack:

        async def start(role: str, number: int, *flags: str) -> SoakedRole:
            address = f"{LOOPBACK}:{(port := ports.pop())}"
            listen = f"--port={port}" if role == "gateway" else f"--listen={address}"
            command = [role, *flags, listen, f"--cluster-secret-file={secret}"]
            api = await stack.enter_async_context(ApiClient(f"http://{address}", keep_alive=False))
            started = SoakedRole(f"{role}-{number}", command, api, footprint)
            stack.push_async_callback(started.stop)
            if role == "scheduler":
                join.append(f"--scheduler={address}")
            return started

        join, unit = list[str](), f"--unit-size={cluster.unit_size}"
        scheduling = f"--policy={cluster.policy}", f"--disaggregate={cluster.disaggregate}", unit
        engine = SMALL_MODEL, "--engine=sim", f"--profile={profile}", f"--kv-blocks={BLOCKS}", unit
        delay = f"--shutdown-delay-s={_SHUTDOWN_DELAY_S}"
        roles = SoakedRoles(
            [await start("scheduler", n, *scheduling) for n in range(_SCHEDULERS)],
            [await start("gateway", n, *join, delay) for n in range(gateways)],
            [await start("instance", n, *engine, *join) for n in range(instances)],
        )
        for role in *roles.schedulers, *roles.instances, *roles.gateways:
            await role.until_ready()
        yield roles
