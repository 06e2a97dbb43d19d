"""What an instance or a gateway does at SIGTERM: it asks to be drained."""

import asyncio
from typing import NoReturn

from kvferry.links.calls import Calls
from kvferry.protocol.messages import SUPERVISOR
from kvferry.protocol.questions import Terminating

_REPEAT_S = 1.0


async def give_notice(terminated: asyncio.Event, calls: Calls) -> NoReturn:
    await terminated.wait()
    while True:  # The link may be down just now.
        calls.tell(SUPERVISOR, Terminating())
        await asyncio.sleep(_REPEAT_S)
