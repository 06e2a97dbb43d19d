"""The gateway's role: the ledgers of its live requests, and the instances that it can reach."""

from kvferry.ledger.ledger import Ledger
from kvferry.ledger.records import Migrated, Request
from kvferry.ledger.settings import LedgerSettings
from kvferry.protocol.errors import Failure
from kvferry.protocol.keys import root_key
from kvferry.protocol.messages import (
    SCHEDULER,
    CannotMigrate,
    Closed,
    Failed,
    Hello,
    Message,
    Output,
    Place,
    Preempted,
    Prefilled,
    Reach,
    Recall,
    Refused,
    Reject,
    Revoke,
    Settled,
    Started,
    Stopped,
    Warmed,
)
from kvferry.protocol.roles import Action, Send
from kvferry.protocol.terms import Finish, InstanceInfo

_NO_SCHEDULER = "the scheduler can't be reached"


class Ledgers:
    def __init__(self, fingerprint: str, settings: LedgerSettings) -> None:
        self.live: dict[str, Ledger] = {}
        self.instances: dict[str, InstanceInfo] = {}
        self._fingerprint = fingerprint
        self._settings = settings
        self._has_scheduler = False

    def open(
        self, request: Request, now: float, leader: Ledger | None = None, is_accepted: bool = False
    ) -> tuple[Ledger, list[Action]]:
        """`leader` has computed the same prompt. A full queue refuses none that `is_accepted`."""
        # Without prefix caching a request still needs keys, to migrate. They just match no other's.
        own_salt = None if self._settings.enable_prefix_caching else request.id
        root = root_key(self._fingerprint, request.cache_salt, own_salt)
        ledger = Ledger(request, root, self.instances, self._settings, now)
        if leader:
            ledger.follow(leader)
        self.live[request.id] = ledger
        return ledger, ledger.submit(now, returning=is_accepted)

    def close(self, request: str, end: Finish | Failure) -> list[Action]:
        ledger = self.live.pop(request, None)
        return ledger.close(end) if ledger else []

    def migrate(self, request: str, to: str | None) -> list[Action]:
        if not self._has_scheduler:
            return [Migrated(request, _NO_SCHEDULER)]
        return self.live[request].migrate(to)

    def handle(self, sender: str, message: Message, now: float) -> list[Action]:
        match message:
            case Output(deltas):
                actions: list[Action] = []
                for delta in deltas:
                    if ledger := self.live.get(delta.request):
                        actions += ledger.on_delta(delta, now)
                        if ledger.end:
                            del self.live[delta.request]
                return actions
            case Hello():
                return self._on_hello(sender, message, now)
            case Closed():
                return self._on_closed(sender, now)
            case Reject(request, failure) if ledger := self.live.get(request):
                actions = ledger.on_rejected(failure)
                self._forget_ended([ledger])
                return actions
            case Failed(request, attempt, failure) if ledger := self.live.get(request):
                actions = ledger.on_failed(attempt, failure)
                self._forget_ended([ledger])
                return actions
            case Place(request, attempt) if request not in self.live:
                return [Send(SCHEDULER, Settled(attempt, started=False))]
        return self._route(message, now)

    def tick(self, now: float) -> list[Action]:
        unsettled = [
            ledger
            for ledger in self.live.values()
            if ledger.migration or not (ledger.current and ledger.output)
        ]
        actions = [action for ledger in unsettled for action in ledger.tick(now)]
        self._forget_ended(unsettled)
        return actions

    def _route(self, message: Message, now: float) -> list[Action]:
        live = self.live
        match message:
            case Place(request):
                return live[request].on_place(message, now)
            case Recall(request) if request in live:
                return live[request].on_recall(message, now)
            case Revoke(request, attempt) if request in live:
                return live[request].on_revoke(attempt)
            case CannotMigrate(request, why) if request in live:
                return live[request].on_cannot_migrate(why)
            case Warmed(request) if request in live:
                return live[request].on_warmed(message, now)
            case Prefilled(request, attempt, tokens) if request in live:
                return live[request].on_prefilled(attempt, tokens)
            case Refused(request, attempt) if request in live:
                return live[request].on_refused(attempt, now)
            case Started(request) if request in live:
                return live[request].on_started(message)
            case Stopped(request, attempt) if request in live:
                return live[request].on_stopped(attempt, now)
            case Preempted(request) if request in live:
                return live[request].on_preempted(message, now)
        return []

    def _on_hello(self, peer: str, hello: Hello, now: float) -> list[Action]:
        if hello.instance:
            self.instances[peer] = hello.instance
            return self._reach()
        # The scheduler's state is soft: tell it again who is waiting.
        self._has_scheduler = True
        queued = [ledger for ledger in self.live.values() if not ledger.current]
        # It decides afresh on those that never ran, since some came while it was away.
        submits = (ledger.submit(now, returning=bool(ledger.attempts)) for ledger in queued)
        return self._reach() + [action for submit in submits for action in submit]

    def _on_closed(self, peer: str, now: float) -> list[Action]:
        ledgers = list(self.live.values())
        if peer == SCHEDULER:
            self._has_scheduler = False
            return [a for ledger in ledgers for a in ledger.on_cannot_migrate(_NO_SCHEDULER)]
        del self.instances[peer]
        actions = self._reach() + [a for led in ledgers for a in led.on_instance_lost(peer, now)]
        self._forget_ended(ledgers)
        return actions

    def _reach(self) -> list[Action]:
        return [Send(SCHEDULER, Reach(frozenset(self.instances)))]

    def _forget_ended(self, ledgers: list[Ledger]) -> None:
        for ledger in ledgers:
            if ledger.end:
                del self.live[ledger.request.id]
