"""Questions and their answers, over links."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import reduce
from itertools import count
from operator import or_
from typing import Any

import msgspec

from kvferry.links.settings import LinkSettings
from kvferry.links.switchboard import Switchboard
from kvferry.protocol.errors import AnswerError
from kvferry.protocol.messages import Answer, Ask, Closed, Hello, Message
from kvferry.protocol.questions import Question
from kvferry.protocol.roles import Action, Send
from kvferry.protocol.secret import Secret

log = logging.getLogger(__name__)

_decode = msgspec.msgpack.Decoder(reduce(or_, Question.__subclasses__())).decode


class Calls:
    """Questions are taken up in the order in which they were asked, each in a task of its own."""

    def __init__(
        self,
        hello: Hello,
        answer: Callable[[str, Question], Awaitable[Any]],
        on_link: Callable[[str, Hello | None], None],
        settings: LinkSettings,
        secret: Secret,
    ) -> None:
        """`on_link` gets a peer's greeting, and None when its link has ended."""
        self.board = Switchboard(hello, self, lambda _: None, settings, secret)
        self._answer = answer
        self._on_link = on_link
        self._ids = count()
        self._unanswered: dict[str, dict[int, asyncio.Future[Answer]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def ask(self, peer: str, question: Question) -> Any:
        """Raises `AnswerError` at a refusal, or without a link."""
        if (unanswered := self._unanswered.get(peer)) is None:
            raise _unreachable(peer)
        future = unanswered[id := next(self._ids)] = asyncio.Future[Answer]()
        self._send(peer, Ask(id, msgspec.msgpack.encode(question)))
        try:
            answer = await future
        finally:
            del unanswered[id]
        if answer.error:
            raise AnswerError(*answer.error)
        return answer.value

    def tell(self, peer: str, question: Question) -> None:
        """Without a link it is lost."""
        self._send(peer, Ask(None, msgspec.msgpack.encode(question)))

    def handle(self, sender: str, message: Message, now: float) -> list[Action]:
        match message:
            case Hello():
                self._unanswered[sender] = {}
                self._on_link(sender, message)
            case Closed():
                for id in (unanswered := self._unanswered.pop(sender)):
                    _settle(unanswered[id], Answer(id, error=_unreachable(sender).fields))
                self._on_link(sender, None)
            case Ask():
                self._tasks.add(task := asyncio.create_task(self._take_up(sender, message)))
                task.add_done_callback(self._tasks.discard)
            case Answer(id) if future := self._unanswered[sender].get(id):
                _settle(future, message)
        return []

    def tick(self, now: float) -> list[Action]:
        return []

    async def _take_up(self, peer: str, ask: Ask) -> None:
        value, error = None, None
        try:
            value = await self._answer(peer, _decode(ask.question))
        except AnswerError as refusal:
            error = refusal.fields
        except Exception:
            log.exception("A question from %s failed", peer)
            error = AnswerError(500, "The server failed. Its log has the cause.").fields
        if ask.id is not None:
            self._send(peer, Answer(ask.id, value, error))

    def _send(self, peer: str, message: Message) -> None:
        self.board.perform([Send(peer, message)])


def _unreachable(peer: str) -> AnswerError:
    return AnswerError(503, f"The link to {peer} is down.", "not_ready")


def _settle(future: asyncio.Future[Answer], answer: Answer) -> None:
    if not future.done():
        future.set_result(answer)
