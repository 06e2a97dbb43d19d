"""An instance in virtual time: the production role, over a simulated engine and copies."""

from collections.abc import Mapping

from kvferry.engines.sim.engine import SimEngine
from kvferry.leases.actions import AbortFetch, Fetch, Step
from kvferry.leases.stepped import Stepped
from kvferry.protocol.keys import Key
from kvferry.protocol.messages import VERSION, Hello, InstanceInfo
from kvferry.protocol.roles import Action
from kvferry.simulator.network import Network, Node
from kvferry.transfer.settings import TransferSettings


class VirtualInstance(Node[Stepped]):
    def __init__(
        self, network: Network, name: str, engine: SimEngine, peers: Mapping[str, "VirtualInstance"]
    ) -> None:
        hello = Hello(VERSION, "", name, InstanceInfo(engine.capacity, block_address=name))
        super().__init__(network, hello, Stepped(engine.capacity), self._act)
        self.engine = engine
        self.is_stuck = False
        """Its engine finishes no step, while the rest of the process works."""
        self._peers = peers
        self._fetches: dict[int, Fetch] = {}

    @property
    def is_fetching(self) -> bool:
        return bool(self._fetches)

    def lend(self, keys: list[Key]) -> list[int]:
        return self.role.pool.pin_prefix(keys)

    def _act(self, action: Action) -> None:
        match action:
            case Step():
                self._begin_step(action)
            case Fetch(attempt):
                self._fetches[attempt] = action
                self.after(self._network.delay_s(), self._begin_copy, action)
            case AbortFetch(attempt):
                self.after(0, self._end_fetch, self._fetches[attempt], 0, True)

    def _begin_step(self, step: Step) -> None:
        self.after(self.engine.profile.step_s(step.batch), self._finish_step, step)

    def _finish_step(self, step: Step) -> None:
        # The KV is written last of all, which is the worst time for a block given away too soon.
        if not self.is_stuck:
            self.perform(self.role.stepped(self.engine.compute(step.batch), self._clock.now))

    def _begin_copy(self, fetch: Fetch) -> None:
        source = self._peers[fetch.source]
        if not self._network.reaches(self, source):
            self._break_off(fetch, source, 0)
            return
        lent = source.lend(fetch.keys)
        self._clock.after(self.engine.transfer_delay_s(len(lent)), self._copy, fetch, source, lent)

    def _copy(self, fetch: Fetch, source: "VirtualInstance", lent: list[int]) -> None:
        is_whole = self._network.reaches(self, source)
        count = len(lent) if is_whole else len(lent) // 2
        if self._fetches.get(fetch.attempt) is fetch:
            self._write(lent[:count], fetch.blocks, source)
        source.call(source.role.pool.unpin, lent)
        if is_whole:
            self._end_fetch(fetch, count, False)
        else:
            self._break_off(fetch, source, count)

    def _write(self, theirs: list[int], ours: list[int], source: "VirtualInstance") -> None:
        for their_block, our_block in zip(theirs, ours, strict=False):
            self.engine.memory.write(our_block, source.engine.memory.read(their_block))

    def _break_off(self, fetch: Fetch, source: "VirtualInstance", count: int) -> None:
        notice_s = TransferSettings.transfer_timeout_s if source.is_alive else 0
        self.after(notice_s, self._end_fetch, fetch, count, True)

    def _end_fetch(self, fetch: Fetch, count: int, failed: bool) -> None:
        if self._fetches.get(fetch.attempt) is fetch:
            del self._fetches[fetch.attempt]
            self.perform(self.role.fetched(fetch.attempt, count, failed, self._clock.now))
