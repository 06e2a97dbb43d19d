"""The `vllm serve` process, under its watchdog."""

import asyncio
import re
import subprocess
import sys
import threading

from kvferry.engines.vllm import watchdog
from kvferry.engines.vllm.command import Command
from kvferry.protocol.errors import EngineError, UsageError

_ERROR = re.compile(r"\b(?:\w+Error|error): .*")
_ECHO = re.compile("root cause above|EngineDeadError")
_LAST_WORDS_WAIT_S = 1.0


class VllmProcess:
    def __init__(self, command: Command) -> None:
        self._popen = subprocess.Popen(
            [sys.executable, "-I", watchdog.__file__, *command.argv],
            env=command.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        self._socket = command.socket
        self.cause = ""
        """The last error that it printed."""
        self._relay = threading.Thread(target=self._relay_output, daemon=True)
        self._relay.start()

    async def check(self) -> None:
        if (code := self._popen.poll()) is not None:
            await asyncio.to_thread(self._relay.join, _LAST_WORDS_WAIT_S)
            kind = UsageError if code == 2 else EngineError  # 2 is for a bad flag
            raise kind(f"vLLM exited with code {code}. {self.cause}")
        if not self._socket.exists():  # Open connections would pass the probes, and new ones fail.
            raise EngineError(f"vLLM's sockets in {self._socket.parent} were deleted.")

    def _relay_output(self) -> None:
        assert self._popen.stdout
        for line in self._popen.stdout:
            print(line, end="", file=sys.stderr)
            if (found := _ERROR.search(line)) and not _ECHO.search(line):
                self.cause = found[0]
