"""Hosts `Ledgers`, and tells HTTP replies when theirs have news."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kvferry.gateway.recorder import Recorder
from kvferry.gateway.summary import add_hops, summarize
from kvferry.ledger.hops import Hops
from kvferry.ledger.ledger import Ledger
from kvferry.ledger.ledgers import Ledgers
from kvferry.ledger.records import Advanced, Ended, Migrated, Origin, Request
from kvferry.ledger.settings import LedgerSettings
from kvferry.ledger.witness import Witness
from kvferry.links.settings import LinkSettings
from kvferry.links.switchboard import Switchboard
from kvferry.protocol.errors import Failure
from kvferry.protocol.events import Report
from kvferry.protocol.messages import Hello
from kvferry.protocol.questions import Directory
from kvferry.protocol.roles import Action
from kvferry.protocol.secret import Secret
from kvferry.protocol.terms import Finish

Listener = Callable[[], None]

SHUTTING_DOWN = Failure("shutting_down", "The server is shutting down.")

_FINISHED_KEPT = 4096


@dataclass
class Ticket:
    """A handler's hold on its request. The ledger is the buffer, so no client slows a link."""

    ledger: Ledger
    origin: Origin
    on_news: Listener


class Gateway:
    def __init__(
        self,
        hello: Hello,
        settings: LedgerSettings,
        links: LinkSettings,
        secret: Secret,
        recorder: Recorder | None,
        report: Report | None,
    ) -> None:
        self._report = report
        self._recorder = recorder
        self.ledgers = Ledgers(hello.fingerprint, settings)
        self.board = Switchboard(hello, self.ledgers, self._on_action, links, secret)
        self.directory = Directory()
        self.is_closing = False
        self._tickets: dict[str, Ticket] = {}
        self._to_tell: dict[Listener, None] = {}
        self._finished: OrderedDict[str, tuple[dict[str, Any], Hops | None]] = OrderedDict()
        self._migrations: dict[str, asyncio.Future[str | None]] = {}

    @property
    def closed_because(self) -> str | None:
        if self.is_closing:
            return SHUTTING_DOWN.message
        return None if self.directory.is_open else "The model is still loading."

    @property
    def unready_because(self) -> str | None:
        has_one = self.ledgers.instances.keys() - self.directory.leaving.keys()
        return self.closed_because or (None if has_one else "No instance is ready.")

    def open(
        self,
        request: Request,
        on_news: Listener,
        origin: Origin,
        leader: Ledger | None,
        is_accepted: bool,
    ) -> Ledger:
        ledger, actions = self.ledgers.open(request, time.monotonic(), leader, is_accepted)
        ledger.trace = origin.trace
        self._tickets[request.id] = Ticket(ledger, origin, on_news)
        if self._report:
            ledger.witness = Witness(ledger, origin, self._report)
        if self._recorder:
            self._recorder.opened(ledger)
        self.board.perform(actions)
        return ledger

    def tell(self, listener: Listener) -> None:
        """Soon and not now, since it may close a request whose actions are being carried out."""
        if not self._to_tell:
            asyncio.get_running_loop().call_soon(self._tell_all)
        self._to_tell[listener] = None

    def stop_telling(self, listener: Listener) -> None:
        self._to_tell.pop(listener, None)

    def live_choices(self, id: str) -> list[str]:
        """A completion's id stands for all of its choices."""
        return [live for live in self._tickets if id in (live, live.partition(".")[0])]

    def close(self, request: str, end: Finish | Failure) -> None:
        self.board.perform(self.ledgers.close(request, end))

    async def migrate(self, request: str, to: str | None) -> str | None:
        """Returns once the request has produced a token elsewhere, or with why it hasn't."""
        if request not in self._tickets:
            return "it has ended"
        if request in self._migrations:
            return "it is already migrating"
        outcome = self._migrations[request] = asyncio.Future[str | None]()
        self.board.perform(self.ledgers.migrate(request, to))
        return await asyncio.shield(outcome)

    def summary(self, request: str, *, with_hops: bool = True) -> dict[str, Any] | None:
        ticket = self._tickets.get(request)
        if not (found := self._summarize(ticket) if ticket else self._finished.get(request)):
            return None
        summary, hops = found
        return add_hops(summary, hops) if with_hops else summary

    def _summarize(self, ticket: Ticket) -> tuple[dict[str, Any], Hops | None]:
        """The hops go on after the ledger's end, until the last chunk is written."""
        ledger, name = ticket.ledger, self.board.hello.name
        summary = summarize(ledger, name, ticket.origin, time.monotonic())
        return summary, ledger.witness.hops if ledger.witness else None

    def _tell_all(self) -> None:
        listeners, self._to_tell = self._to_tell, {}
        for listener in listeners:
            listener()

    def _on_action(self, action: Action) -> None:
        if type(action) is Advanced:  # It comes for every token, and `match` is slow.
            self.tell(self._tickets[action.request].on_news)
            return
        match action:
            case Migrated(request, why_not):
                self._migrations.pop(request).set_result(why_not)
            case Ended(request):
                ticket = self._tickets.pop(request)
                self.tell(ticket.on_news)
                if self._recorder:
                    self._recorder.ended(ticket.ledger)
                self._finished[request] = self._summarize(ticket)
                if witness := ticket.ledger.witness:
                    witness.ended(time.monotonic())
                    ticket.ledger.witness = None  # They refer to each other.
                if len(self._finished) > _FINISHED_KEPT:
                    self._finished.popitem(last=False)
