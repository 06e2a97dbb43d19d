"""Starting a server inside a command, which then uses it as any client would."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from kvferry.cli.api_client import ApiClient, HttpStatusError
from kvferry.cli.serve import make_server, run_server
from kvferry.launcher.settings import ServeSettings
from kvferry.protocol.errors import CommandError, UsageError

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OWN_CLUSTER = {"model": SMALL_MODEL, "instances": "2", "port": "0"}


def with_own_cluster(settings: ServeSettings, use: Callable[[ApiClient], Awaitable[None]]) -> None:
    """Start a server, call `use` once it is ready, and then stop it."""
    if settings.cluster.instances == 1:
        raise UsageError("A migration needs at least 2 --instances.")
    if settings.server.ssl_cert_reqs:
        raise UsageError("This command has no client certificate. Leave --ssl-cert-reqs out.")
    if settings.server.tenants and not settings.server.api_key:
        raise UsageError("This command has no tenant's key. Leave --tenants out, or add --api-key.")
    server = make_server(replace(settings, engine=settings.engine.slow_enough_to_watch()))
    keys = next(iter(settings.server.api_key), None), settings.server.admin_key

    async def when_ready() -> None:
        try:
            # The server is this very process, whatever name its certificate has.
            async with ApiClient(server.url, *keys, ssl=False) as client:
                await use(client)
        except HttpStatusError as error:
            raise CommandError(error.message or str(error)) from None
        server.stop()

    run_server(server, when_ready)
