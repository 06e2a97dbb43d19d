"""`kvferry demo`. It uses the server as any client would, over HTTP."""

import asyncio
import os
import signal
import statistics
import time
from collections.abc import AsyncIterator
from itertools import pairwise

from kvferry.cli.api_client import ApiClient
from kvferry.cli.commands import Commands
from kvferry.cli.config.options import add_with_settings
from kvferry.cli.own_cluster import OWN_CLUSTER, with_own_cluster
from kvferry.cli.tables import attempts_table, console
from kvferry.launcher.settings import ServeSettings
from kvferry.observe.logs import log_held_back
from kvferry.protocol.errors import CommandError, UsageError

_PROMPT = "Tell me a story about a ferry that crosses a stormy sea."
_TOKENS, _MIGRATE_AT, _KILL_AFTER = 120, 30, 40


def register(commands: Commands) -> None:
    parser = add_with_settings(commands, "demo", demo, ServeSettings, OWN_CLUSTER)
    parser.usage = "kvferry demo [MODEL] [flags of serve]"


def demo(settings: ServeSettings) -> None:
    """Stream an answer, migrate it, kill its instance, and compare with an undisturbed run."""
    if settings.cluster.ray_address:
        raise UsageError("The demo kills a process on this machine, so it takes no --ray-address.")
    with_own_cluster(settings, lambda client: _Demo(client).run())


class _Demo:
    def __init__(self, client: ApiClient) -> None:
        self._client = client
        self._id = ""

    async def run(self) -> None:
        with log_held_back():
            console.print(f"\n> {_PROMPT}\n\nFirst, undisturbed:\n", style="bold")
            expected, times = "", []
            async for text in self._stream("undisturbed"):
                expected += text
                times.append(time.monotonic())
                _print(text, "dim")

            console.print("\n\nNow with a migration and a kill:\n", style="bold")
            actual = await self._disturbed()
            console.print("\n")

        console.print()
        console.print(attempts_table(await self._client.call(f"/admin/requests/{self._id}")))
        gap_s = statistics.median(later - earlier for earlier, later in pairwise(times))
        console.print(f"\nThe usual gap between tokens is {gap_s * 1000:.0f} ms.")
        if actual != expected:
            raise CommandError(
                "The text differs from the undisturbed run's. That is to be expected in 16-bit "
                "arithmetic, moved or not. Try --dtype float32."
            )
        console.print("The text equals the undisturbed run's.\n", style="bold green")

    async def _disturbed(self) -> str:
        deltas: list[str] = []
        style, migration, kill_at = "cyan", None, None
        async for text in self._stream("disturbed"):
            deltas.append(text)
            _print(text, style)
            if len(deltas) == _MIGRATE_AT:
                migrate = self._client.call(f"/admin/requests/{self._id}/migrate", {})
                migration = asyncio.create_task(migrate)
            elif migration and migration.done() and not kill_at:
                _print(f" [migrated to {migration.result()['instance']}]", "bold yellow")
                style, kill_at = "magenta", len(deltas) + _KILL_AFTER
            elif migration and len(deltas) == kill_at:
                killed = await self._kill(migration.result()["instance"])
                _print(f" [SIGKILL to {killed}]", "bold red")
                style = "cyan"
        if not kill_at or kill_at >= len(deltas):
            await asyncio.gather(*filter(None, [migration]), return_exceptions=True)
            raise CommandError("The answer was over before it could be both migrated and killed.")
        return "".join(deltas)

    async def _kill(self, id: str) -> str:
        for instance in (await self._client.call("/admin/instances"))["instances"]:
            if instance["id"] == id:
                os.kill(instance["pid"], signal.SIGKILL)
        return id

    async def _stream(self, salt: str) -> AsyncIterator[str]:
        """Each token's text. The salt keeps one run from using the other's blocks."""
        body = {
            "messages": [{"role": "user", "content": _PROMPT}],
            "temperature": 0,
            "min_tokens": _TOKENS,
            "max_tokens": _TOKENS,
            "cache_salt": salt,
            "return_token_ids": True,
            "stream": True,
        }
        async for chunk in self._client.stream("/v1/chat/completions", body):
            self._id = chunk["id"]
            if chunk["choices"][0]["token_ids"]:
                yield chunk["choices"][0]["delta"]["content"]


def _print(text: str, style: str) -> None:
    console.print(text, style=style, end="", soft_wrap=True)
