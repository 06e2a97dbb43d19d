"""The `vllm serve` process."""

import asyncio
import logging
import re
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from kvferry.engines.http import Http
from kvferry.engines.vllm.command import Command
from kvferry.processes import start_command
from kvferry.protocol.errors import EngineError, UsageError

log = logging.getLogger(__name__)

_POLL_S = 0.1
_ERROR = re.compile(r"\b(?:\w+Error|error): .*")
_ECHO = re.compile("root cause above|EngineDeadError")


class VllmProcess:
    def __init__(self, command: Command) -> None:
        self._command, self._socket = command, command.socket
        self._start(command.argv)

    def _start(self, argv: list[str]) -> None:
        self.last_error, self._argv = "", argv
        self._child = start_command(
            *argv, environment=self._command.environment, on_line=self._relay
        )

    async def check(self) -> None:
        if self._child.exit_code is not None:
            code = await self._child.wait()
            # Asking vLLM for its flags beforehand would slow every start.
            unknown = self.last_error.partition("unrecognized arguments: ")[2].split()
            if lacking := self._command.optional_flags.intersection(unknown, self._argv):
                log.info("This vLLM lacks %s, and starts again without", ", ".join(sorted(lacking)))
                self._start([arg for arg in self._argv if arg not in lacking])
                return
            kind = UsageError if code == 2 else EngineError  # 2 is for a bad flag
            raise kind(f"vLLM exited with code {code}. {self.last_error}")
        if not self._socket.exists():  # Open connections would pass the probes, and new ones fail.
            raise EngineError(f"vLLM's sockets in {self._socket.parent} were deleted.")

    async def wait_until_serving(self, http: Http) -> None:
        while True:
            with suppress(EngineError, TimeoutError):
                async with asyncio.timeout(10 * _POLL_S):
                    await http.text("/health")
                    return
            await self.check()
            await asyncio.sleep(_POLL_S)

    @asynccontextmanager
    async def probing(self, http: Http) -> AsyncIterator[None]:
        """Checks its health. An error, also in the block, gains the last one that vLLM logged."""
        await self.check()
        try:
            await http.text("/health")
            yield
        except EngineError as error:
            raise EngineError(f"{error} {self.last_error}") from None

    async def stop(self) -> None:
        await self._child.stop()

    def _relay(self, line: str) -> None:
        sys.stderr.write(f"{line}\n")
        if (found := _ERROR.search(line)) and not _ECHO.search(line):
            self.last_error = found[0]
