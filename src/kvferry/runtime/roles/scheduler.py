"""Playing the scheduler. All that a new one needs, it gets from the directory and its peers."""

import asyncio
import secrets
import time
from typing import Any, NoReturn

from msgspec.structs import replace

from kvferry.links.calls import Calls
from kvferry.links.switchboard import Switchboard
from kvferry.policy.choose import make_policy
from kvferry.protocol import questions as q
from kvferry.protocol.messages import SCHEDULER, SUPERVISOR, Hello
from kvferry.protocol.roles import TICK_S, Action
from kvferry.protocol.terms import Phase
from kvferry.runtime.launch import Launch
from kvferry.scheduler.autoscaler import loads_of
from kvferry.scheduler.evacuation import Emptied
from kvferry.scheduler.policy import Policy
from kvferry.scheduler.scheduler import Scheduler
from kvferry.scheduler.view import InstanceView


async def play_scheduler(launch: Launch) -> None:
    settings = launch.settings
    host = SchedulerHost(launch, make_policy(settings.policy.policy, settings.scheduling))
    if not launch.host:
        launch.make_folder()
    async with host.board.listen(launch.listens_at) as address, asyncio.TaskGroup() as tasks:
        host.calls.board.hello = replace(launch.hello, address=address)
        tasks.create_task(host.calls.board.dial(launch.supervisor))
        await host.run()


class SchedulerHost:
    def __init__(self, launch: Launch, policy: Policy) -> None:
        links, secret = launch.settings.links, launch.secret
        self._settings = launch.settings.scheduling
        self._scheduler = Scheduler(self._settings, policy, secrets.randbits(62))
        hello = replace(launch.hello, name=SCHEDULER)
        self.board = Switchboard(hello, self._scheduler, self._on_action, links, secret)
        self.calls = Calls(launch.hello, self._answer, self._on_link, links, secret)
        self._reachable: q.Reachable | None = None

    async def run(self) -> NoReturn:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.board.keep_time())
            fleet = self._scheduler.fleet
            while True:
                await asyncio.sleep(TICK_S)
                known, reach = frozenset(fleet.instances), list(fleet.reach.values())
                reachable = q.Reachable(known.intersection(*reach), known & set().union(*reach))
                if reach and reachable != self._reachable:
                    self._reachable = reachable
                    self.calls.tell(SUPERVISOR, reachable)

    async def _answer(self, peer: str, question: q.Question) -> Any:
        fleet = self._scheduler.fleet
        match question:
            case q.Directory():
                self.board.keep(question.instances.values())
                self.board.perform(self._scheduler.evacuate(question.leaving, time.monotonic()))
            case q.Survey():
                loads = {id: _load(instance) for id, instance in fleet.instances.items()}
                sides = loads_of(fleet, self._settings, time.monotonic())
                return {"queued": fleet.queued, "loads": loads, "sides": sides}
        return None

    def _on_link(self, peer: str, hello: Hello | None) -> None:
        self._reachable = None

    def _on_action(self, action: Action) -> None:
        assert isinstance(action, Emptied)
        self.calls.tell(SUPERVISOR, q.Emptied(action.instance))


def _load(instance: InstanceView) -> dict[str, int]:
    load = instance.load
    return {
        "running": sum(resident.phase is Phase.RUNNING for resident in load.residents),
        "waiting": instance.waiting,
        "blocks_held": load.blocks_held,
        "blocks_cached": load.blocks_cached,
        "blocks_swapped": load.blocks_swapped,
    }
