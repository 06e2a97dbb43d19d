"""Playing a workload against any OpenAI-style server, on the real clock."""

import asyncio
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from typing import Any

import aiohttp
import msgspec

from kvferry.observe.records import MIGRATION_REASONS, Arrival, Record
from kvferry.protocol.errors import UsageError
from kvferry.simulator.workloads.run import RunResult

_FAILURES = (aiohttp.ClientError, OSError, ValueError, LookupError, TypeError)
"""The network's, and those of reading a reply that isn't what it should be."""


class LoadClient:
    def __init__(
        self, url: str, api_key: str | None, admin_key: str | None, timeout_s: float
    ) -> None:
        self._url = url
        self._api = _bearer(api_key)
        self._admin = _bearer(admin_key)
        self._timeout = aiohttp.ClientTimeout(sock_connect=30, sock_read=timeout_s)
        self._salt = secrets.token_hex()  # so that no run finds an earlier one's prefixes cached

    async def play(
        self, arrivals: list[Arrival], model: str | None, on_request_done: Callable[[], object]
    ) -> RunResult:
        """Each request is sent at its time, however many are still open."""
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        async with aiohttp.ClientSession(connector=connector, timeout=self._timeout) as self._http:
            model = await self._find_model(model)
            cluster = await self._ask_kvferry("instances")
            policy, instances = cluster.get("policy"), len(cluster.get("instances", ())) or None

            async def one(number: int, arrival: Arrival) -> Record:
                outcome = await self._send(model, number, arrival, has_admin=bool(cluster))
                on_request_done()
                return Record.of(arrival, policy, instances, **outcome)

            began, tasks = time.monotonic(), []
            async with asyncio.TaskGroup() as group:
                for number, arrival in enumerate(arrivals):
                    await asyncio.sleep(began + arrival.arrival_s - time.monotonic())
                    tasks.append(group.create_task(one(number, arrival)))
        return RunResult([task.result() for task in tasks])

    async def _find_model(self, given: str | None) -> str:
        try:
            async with self._http.get(f"{self._url}/v1/models", headers=self._api) as response:
                if response.status == 401:
                    raise UsageError(f"{self._url} needs its --api-key.")
                return given or str((await response.json())["data"][0]["id"])
        except _FAILURES as error:
            raise UsageError(
                f"Can't list the models at {self._url}: {error}. Check --url."
            ) from None

    async def _ask_kvferry(self, path: str) -> dict[str, Any]:
        """Empty if the server is another kind, or its admin routes are closed to us."""
        with suppress(*_FAILURES):
            async with self._http.get(f"{self._url}/admin/{path}", headers=self._admin) as response:
                if response.ok:
                    return dict(await response.json())
        return {}

    async def _send(
        self, model: str, number: int, arrival: Arrival, *, has_admin: bool
    ) -> dict[str, Any]:
        body = {
            "model": model,
            "prompt": arrival.prompt(number, self._salt),
            "max_tokens": arrival.output_tokens,
            "ignore_eos": True,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
            "return_token_ids": True,  # so that a token with no text still has its chunk
            **({"priority": arrival.priority} if arrival.priority else {}),
        }
        sent = time.monotonic()
        try:
            times, last = await self._stream(body)
            usage = last.get("usage") or {}
            outcome = {
                "output_tokens": usage.get("completion_tokens", len(times)),
                "ttft_s": times[0] - sent,
                "latency_s": times[-1] - sent,
                "worst_gap_s": max((later - t for t, later in pairwise(times)), default=0.0),
                "cached_tokens": (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
                or 0,
            }
        except _FAILURES as error:
            return {"error": str(error) or type(error).__name__}
        if has_admin and (request := await self._ask_kvferry(f"requests/{last['id']}")):
            outcome["migrations"] = sum(
                a["reason"] in MIGRATION_REASONS for a in request["attempts"]
            )
            outcome["preemptions"] = request["preemptions"]
        return outcome

    async def _stream(self, body: dict[str, Any]) -> tuple[list[float], dict[str, Any]]:
        """When each chunk with a choice came, and the last chunk."""
        times, chunk, has_finished = [], {}, False
        async with self._http.post(
            f"{self._url}/v1/completions", json=body, headers=self._api
        ) as response:
            if not response.ok:
                raise ValueError(f"HTTP {response.status}: {(await response.text())[:300]}")
            async for line in response.content:
                if (data := line.removeprefix(b"data:").strip()).startswith(b"{"):
                    chunk = msgspec.json.decode(data)
                    if chunk.get("error"):
                        raise ValueError(str(chunk["error"]))
                    for choice in chunk.get("choices") or ():
                        times.append(time.monotonic())
                        has_finished |= bool(choice.get("finish_reason"))
        if not has_finished:
            raise ValueError("The stream ended before its answer did.")
        return times, chunk


def _bearer(key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}
