"""Control calls and their replies, between supervisors and the roles."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import reduce
from itertools import count
from operator import or_
from typing import Any, NoReturn

import msgspec

from kvferry.protocol.actions import Action, Send
from kvferry.protocol.control import Call
from kvferry.protocol.errors import CallError
from kvferry.protocol.follower import earliest
from kvferry.protocol.messages import CallReply, CallRequest, Closed, Hello, Message
from kvferry.rpc.auth import Secret
from kvferry.rpc.settings import LinkSettings
from kvferry.rpc.transport import Transport

log = logging.getLogger(__name__)

Handler = Callable[[str, Call], Awaitable[Any]]
OnLink = Callable[[str, Hello | None], None]
"""It gets a peer's `Hello`, and None when the peer's link has closed."""

_REPEAT_S = 1.0
_decode = msgspec.msgpack.Decoder(reduce(or_, Call.__subclasses__())).decode


class ControlChannel:
    """Calls are handled in the order in which they were made, each in a task of its own."""

    def __init__(
        self,
        hello: Hello,
        handler: Handler,
        on_link: OnLink,
        settings: LinkSettings,
        secret: Secret,
    ) -> None:
        self.transport = Transport(hello, self, lambda _: None, settings, secret)
        self.supervisors: dict[str, Hello] = {}
        """Those that it has links to."""
        self._handler = handler
        self._on_link = on_link
        self._ids = count()
        self._pending: dict[str, dict[int, asyncio.Future[CallReply]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def leader(self) -> str | None:
        """The supervisor that it follows."""
        return earliest(self.supervisors)

    async def call_leader(self, call: Call) -> Any:
        if not self.leader:
            raise CallError(503, "No scheduler can be reached.", "not_ready")
        return await self.call(self.leader, call)

    def notify_leader(self, call: Call) -> None:
        if self.leader:
            self.notify(self.leader, call)

    def notify_all(self, call: Call) -> None:
        for supervisor in self.supervisors:
            self.notify(supervisor, call)

    async def call(self, peer: str, call: Call) -> Any:
        """Raises `CallError` at a refusal, or without a link."""
        if (pending := self._pending.get(peer)) is None:
            raise _unreachable(peer)
        future = pending[id := next(self._ids)] = asyncio.Future[CallReply]()
        self._send(peer, CallRequest(id, msgspec.msgpack.encode(call)))
        try:
            reply = await future
        finally:
            del pending[id]
        if reply.error:
            raise CallError(*reply.error)
        return reply.value

    def notify(self, peer: str, call: Call) -> None:
        """Without a link it is lost."""
        self._send(peer, CallRequest(None, msgspec.msgpack.encode(call)))

    async def notify_when(self, cause: asyncio.Event, make_call: Callable[[], Call]) -> NoReturn:
        """Notify every supervisor again and again, since links come and go."""
        await cause.wait()
        while True:
            self.notify_all(make_call())
            await asyncio.sleep(_REPEAT_S)

    def handle(self, sender: str, message: Message, now: float) -> list[Action]:
        match message:
            case Hello():
                self._pending[sender] = {}
                if message.stamp is not None:
                    self.supervisors[sender] = message
                self._on_link(sender, message)
            case Closed():
                for id in (pending := self._pending.pop(sender)):
                    _settle(pending[id], CallReply(id, error=_unreachable(sender).fields))
                self.supervisors.pop(sender, None)
                self._on_link(sender, None)
            case CallRequest():
                self._tasks.add(task := asyncio.create_task(self._serve(sender, message)))
                task.add_done_callback(self._tasks.discard)
            case CallReply(id) if future := self._pending[sender].get(id):
                _settle(future, message)
        return []

    def tick(self, now: float) -> list[Action]:
        return []

    async def _serve(self, peer: str, request: CallRequest) -> None:
        value, error = None, None
        try:
            value = await self._handler(peer, _decode(request.call))
        except CallError as refusal:
            error = refusal.fields
        except Exception:
            log.exception("A call from %s failed", peer)
            error = CallError(500, "The server failed. Its log has the cause.").fields
        if request.id is not None:
            self._send(peer, CallReply(request.id, value, error))

    def _send(self, peer: str, message: Message) -> None:
        self.transport.perform([Send(peer, message)])


def _unreachable(peer: str) -> CallError:
    return CallError(503, f"The link to {peer} is down.", "not_ready")


def _settle(future: asyncio.Future[CallReply], reply: CallReply) -> None:
    if not future.done():
        future.set_result(reply)
