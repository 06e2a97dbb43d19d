"""The `vllm serve` process."""

import re
import sys

from kvferry.engines.vllm.command import Command
from kvferry.processes import start_command
from kvferry.protocol.errors import EngineError, UsageError

_ERROR = re.compile(r"\b(?:\w+Error|error): .*")
_ECHO = re.compile("root cause above|EngineDeadError")


class VllmProcess:
    def __init__(self, command: Command) -> None:
        self.last_error = ""
        self._socket = command.socket
        self._child = start_command(
            *command.argv, environment=command.environment, on_line=self._relay
        )

    async def check(self) -> None:
        if self._child.exit_code is not None:
            code = await self._child.wait()
            kind = UsageError if code == 2 else EngineError  # 2 is for a bad flag
            raise kind(f"vLLM exited with code {code}. {self.last_error}")
        if not self._socket.exists():  # Open connections would pass the probes, and new ones fail.
            raise EngineError(f"vLLM's sockets in {self._socket.parent} were deleted.")

    def _relay(self, line: str) -> None:
        sys.stderr.write(f"{line}\n")
        if (found := _ERROR.search(line)) and not _ECHO.search(line):
            self.last_error = found[0]
