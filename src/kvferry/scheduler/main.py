"""Playing the scheduler. All that a new one needs, it gets from the directory and its peers."""

import asyncio
import secrets
import time
from typing import Any, NoReturn

from msgspec.structs import replace

from kvferry.launcher.process_spec import ProcessSpec
from kvferry.protocol import control
from kvferry.protocol.actions import TICK_S, Action
from kvferry.protocol.messages import SCHEDULER, SUPERVISOR, Hello
from kvferry.protocol.types import Phase
from kvferry.rpc.control_channel import ControlChannel
from kvferry.rpc.transport import Transport
from kvferry.scheduler.autoscaler import loads_of
from kvferry.scheduler.drain import Emptied
from kvferry.scheduler.policies.base import Policy
from kvferry.scheduler.policies.registry import make_policy
from kvferry.scheduler.scheduler import Scheduler
from kvferry.scheduler.view import InstanceView


async def play_scheduler(spec: ProcessSpec) -> None:
    settings = spec.settings
    host = SchedulerHost(spec, make_policy(settings.policy.policy, settings.scheduling))
    if not spec.host:
        spec.make_folder()
    async with host.transport.listen(spec.listens_at) as address, asyncio.TaskGroup() as tasks:
        host.calls.transport.hello = replace(spec.hello, address=address)
        tasks.create_task(host.calls.transport.dial(spec.supervisor))
        await host.run()


class SchedulerHost:
    def __init__(self, spec: ProcessSpec, policy: Policy) -> None:
        links, secret = spec.settings.links, spec.secret
        self._settings = spec.settings.scheduling
        self._scheduler = Scheduler(self._settings, policy, secrets.randbits(62))
        hello = replace(spec.hello, name=SCHEDULER)
        self.transport = Transport(hello, self._scheduler, self._on_action, links, secret)
        self.calls = ControlChannel(spec.hello, self._answer, self._on_link, links, secret)
        self._reachable: control.Reachable | None = None

    async def run(self) -> NoReturn:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.transport.keep_time())
            state = self._scheduler.state
            while True:
                await asyncio.sleep(TICK_S)
                known, reach = frozenset(state.instances), list(state.reach.values())
                reachable = control.Reachable(
                    known.intersection(*reach), known & set().union(*reach)
                )
                if reach and reachable != self._reachable:
                    self._reachable = reachable
                    self.calls.tell(SUPERVISOR, reachable)

    async def _answer(self, peer: str, call: control.Call) -> Any:
        state = self._scheduler.state
        match call:
            case control.Membership():
                self.transport.keep(call.instances.values())
                self.transport.perform(self._scheduler.drain(call.leaving, time.monotonic()))
            case control.GetLoads():
                loads = {id: _load(instance) for id, instance in state.instances.items()}
                pd_roles = loads_of(state, self._settings, time.monotonic())
                return {"queued": state.queued, "loads": loads, "sides": pd_roles}
        return None

    def _on_link(self, peer: str, hello: Hello | None) -> None:
        self._reachable = None

    def _on_action(self, action: Action) -> None:
        assert isinstance(action, Emptied)
        self.calls.tell(SUPERVISOR, control.Drained(action.instance))


def _load(instance: InstanceView) -> dict[str, int]:
    load = instance.load
    return {
        "running": sum(resident.phase is Phase.RUNNING for resident in load.residents),
        "waiting": instance.waiting,
        "blocks_held": load.blocks_held,
        "blocks_cached": load.blocks_cached,
        "blocks_swapped": load.blocks_swapped,
    }
