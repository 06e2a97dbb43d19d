"""Reads the tenants file again when it changes."""

import asyncio
import logging

from kvferry.gateway.tenants.keys import ApiKeys
from kvferry.protocol.errors import UsageError, counted
from kvferry.protocol.events import Report, TenantsReloaded

log = logging.getLogger(__name__)

_POLL_S = 0.5


class TenantsWatcher:
    """It compares the text, so renames, swapped links and unchanged timestamps need no care."""

    def __init__(self, keys: ApiKeys, report: Report | None) -> None:
        self._keys = keys
        self._report = report
        self._last = keys.text, ""
        """The text that the last poll read, or why it couldn't."""
        self._settled = self._last
        self._mistake = ""

    async def run(self) -> None:
        """Until cancelled, if there is a file."""
        while self._keys.path:
            await asyncio.sleep(_POLL_S)
            if (event := await asyncio.to_thread(self.poll)) and self._report:
                self._report(event)

    def poll(self) -> TenantsReloaded | None:
        """A change counts once two polls agree, since half a file may be valid too."""
        before, self._last = self._last, self._read()
        if self._last == before != self._settled:
            self._settled = self._last
            self._mistake = self._apply(*self._last)
            if not self._mistake:
                log.info(
                    "Reloaded %s: %s", self._keys.path, counted(len(self._keys.tenants), "tenant")
                )
                return TenantsReloaded("applied")
            log.error("The last good tenants file stays in force. %s", self._mistake)
        return TenantsReloaded("refused") if self._mistake else None

    def _read(self) -> tuple[str | None, str]:
        try:
            return self._keys.read(), ""
        except UsageError as error:
            return None, str(error)

    def _apply(self, text: str | None, why_unread: str) -> str:
        if text is None:
            return why_unread
        try:
            self._keys.apply(text)
        except UsageError as error:
            return str(error)
        return ""
