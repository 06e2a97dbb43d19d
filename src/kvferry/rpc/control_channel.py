"""Questions and their answers, over links."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import reduce
from itertools import count
from operator import or_
from typing import Any, NoReturn

import msgspec

from kvferry.protocol.actions import Action, Send
from kvferry.protocol.control import Call, Terminating
from kvferry.protocol.errors import CallError
from kvferry.protocol.messages import SUPERVISOR, CallReply, CallRequest, Closed, Hello, Message
from kvferry.rpc.auth import Secret
from kvferry.rpc.settings import LinkSettings
from kvferry.rpc.transport import Transport

log = logging.getLogger(__name__)

_decode = msgspec.msgpack.Decoder(reduce(or_, Call.__subclasses__())).decode


class ControlChannel:
    """Questions are taken up in the order in which they were asked, each in a task of its own."""

    def __init__(
        self,
        hello: Hello,
        answer: Callable[[str, Call], Awaitable[Any]],
        on_link: Callable[[str, Hello | None], None],
        settings: LinkSettings,
        secret: Secret,
    ) -> None:
        """`on_link` gets a peer's greeting, and None when its link has ended."""
        self.transport = Transport(hello, self, lambda _: None, settings, secret)
        self._answer = answer
        self._on_link = on_link
        self._ids = count()
        self._unanswered: dict[str, dict[int, asyncio.Future[CallReply]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def ask(self, peer: str, call: Call) -> Any:
        """Raises `CallError` at a refusal, or without a link."""
        if (unanswered := self._unanswered.get(peer)) is None:
            raise _unreachable(peer)
        future = unanswered[id := next(self._ids)] = asyncio.Future[CallReply]()
        self._send(peer, CallRequest(id, msgspec.msgpack.encode(call)))
        try:
            answer = await future
        finally:
            del unanswered[id]
        if answer.error:
            raise CallError(*answer.error)
        return answer.value

    def tell(self, peer: str, call: Call) -> None:
        """Without a link it is lost."""
        self._send(peer, CallRequest(None, msgspec.msgpack.encode(call)))

    def handle(self, sender: str, message: Message, now: float) -> list[Action]:
        match message:
            case Hello():
                self._unanswered[sender] = {}
                self._on_link(sender, message)
            case Closed():
                for id in (unanswered := self._unanswered.pop(sender)):
                    _settle(unanswered[id], CallReply(id, error=_unreachable(sender).fields))
                self._on_link(sender, None)
            case CallRequest():
                self._tasks.add(task := asyncio.create_task(self._take_up(sender, message)))
                task.add_done_callback(self._tasks.discard)
            case CallReply(id) if future := self._unanswered[sender].get(id):
                _settle(future, message)
        return []

    def tick(self, now: float) -> list[Action]:
        return []

    async def _take_up(self, peer: str, ask: CallRequest) -> None:
        value, error = None, None
        try:
            value = await self._answer(peer, _decode(ask.call))
        except CallError as refusal:
            error = refusal.fields
        except Exception:
            log.exception("A question from %s failed", peer)
            error = CallError(500, "The server failed. Its log has the cause.").fields
        if ask.id is not None:
            self._send(peer, CallReply(ask.id, value, error))

    def _send(self, peer: str, message: Message) -> None:
        self.transport.perform([Send(peer, message)])


def _unreachable(peer: str) -> CallError:
    return CallError(503, f"The link to {peer} is down.", "not_ready")


def _settle(future: asyncio.Future[CallReply], answer: CallReply) -> None:
    if not future.done():
        future.set_result(answer)


_REPEAT_S = 1.0


async def give_notice(
    cause: asyncio.Event, calls: ControlChannel, notice: Callable[[], Call] = Terminating
) -> NoReturn:
    await cause.wait()
    while True:  # The link may be down just now.
        calls.tell(SUPERVISOR, notice())
        await asyncio.sleep(_REPEAT_S)
