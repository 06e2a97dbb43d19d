"""For a command that starts a server, and uses it as any client would."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

import httpx

from kvferry.cli.serve import make_server, run_server
from kvferry.launcher.settings import ServeSettings
from kvferry.protocol.errors import UsageError

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OWN_CLUSTER = {"model": SMALL_MODEL, "instances": "2", "port": "0"}


def with_own_cluster(
    settings: ServeSettings, use: Callable[[httpx.AsyncClient, httpx.AsyncClient], Awaitable[None]]
) -> None:
    """`use` gets a client for the inference routes, and one for the admin routes."""
    if settings.cluster.instances == 1:
        raise UsageError("A migration needs at least 2 --instances.")
    if settings.server.ssl_cert_reqs:
        raise UsageError("This command has no client certificate. Leave --ssl-cert-reqs out.")
    server = make_server(replace(settings, engine=settings.engine.slow_enough_to_watch()))

    def client(key: str | None) -> httpx.AsyncClient:
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        # The server is this very process, whatever name its certificate has.
        return httpx.AsyncClient(
            base_url=server.url, headers=headers, timeout=None, trust_env=False, verify=False
        )

    async def when_ready() -> None:
        async with (
            client(next(iter(settings.server.api_key), None)) as api,
            client(settings.server.admin_key) as admin,
        ):
            await use(api, admin)
        server.stop()

    run_server(server, when_ready)
