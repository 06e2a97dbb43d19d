"""Asking the supervisor to be relieved: at SIGTERM, and when a rank is stranded."""

import asyncio
from collections.abc import Callable
from typing import NoReturn

from kvferry.links.calls import Calls
from kvferry.protocol.messages import SUPERVISOR
from kvferry.protocol.questions import Question, Terminating

_REPEAT_S = 1.0


async def give_notice(
    cause: asyncio.Event, calls: Calls, notice: Callable[[], Question] = Terminating
) -> NoReturn:
    await cause.wait()
    while True:  # The link may be down just now.
        calls.tell(SUPERVISOR, notice())
        await asyncio.sleep(_REPEAT_S)
