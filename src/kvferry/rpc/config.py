"""How a process joins its cluster. Every role's config has one of these."""

from collections.abc import AsyncIterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from kvferry.config.files import user_path
from kvferry.protocol.errors import UsageError
from kvferry.protocol.messages import VERSION, Hello
from kvferry.protocol.types import ProcessInfo
from kvferry.rpc.auth import Secret
from kvferry.rpc.control_channel import ControlChannel, Handler, OnLink
from kvferry.rpc.discovery import watch_names
from kvferry.rpc.settings import LinkSettings
from kvferry.rpc.socket_file import make_private_folder

CONTROL_ROUTE, PLACEMENT_ROUTE = "control", "placement"
"""The two routes of a scheduler that stands alone."""

_SHORTEST_SECRET = 16


@dataclass(frozen=True)
class RpcConfig:
    id: str
    fingerprint: str
    links: LinkSettings
    made_secret: Secret | None
    """None if each node reads the secret from its own file, so that it never travels."""
    host: str | None = None
    """Its node's address. None if the cluster is one machine, and links are Unix sockets."""
    folder: str = ""
    """Its own, for sockets. It is made only if there are any."""
    supervisor: str = ""
    """The address of the one that started it."""
    schedulers: tuple[str, ...] = ()
    """For a role that stands alone: names of schedulers, each of which is a supervisor too."""
    process: ProcessInfo | None = None

    @cached_property
    def secret(self) -> Secret:
        return self.made_secret or read_secret(str(self.links.cluster_secret_file))

    @property
    def hello(self) -> Hello:
        return Hello(VERSION, self.fingerprint, self.id, process=self.process)

    async def link_to_supervisors(self, channel: ControlChannel) -> None:
        """Until cancelled. A role that was started by one fails if that refuses it."""
        if self.supervisor:
            await channel.transport.dial(self.supervisor)
        with closing(channel.transport):
            async for addresses in self.watch_schedulers(CONTROL_ROUTE):
                channel.transport.keep(addresses)

    async def watch_schedulers(self, route: str) -> AsyncIterator[list[str]]:
        async for found in watch_names(self.schedulers):
            yield [f"{address}/{route}" for some in found.values() for address in some]

    def listen_address(self) -> str:
        """Call it just before listening, since a folder may be deleted during a long load."""
        return self.host or f"{self.make_folder()}/link"

    def make_folder(self) -> str:
        if not self.host:  # It lies in the server's folder.
            make_private_folder(Path(self.folder).parent)
        make_private_folder(Path(self.folder))
        return self.folder

    def control_channel(
        self, handler: Handler, on_link: OnLink = lambda *_: None
    ) -> ControlChannel:
        return ControlChannel(self.hello, handler, on_link, self.links, self.secret)


def read_secret(file: str) -> Secret:
    try:
        key = user_path(file).read_bytes().strip()
    except OSError as error:
        raise UsageError(f"Can't read --cluster-secret-file {file}: {error.strerror}.") from None
    if len(key) < _SHORTEST_SECRET:
        raise UsageError(
            f"--cluster-secret-file {file} has {len(key)} bytes, and a secret needs "
            f"{_SHORTEST_SECRET}. Make one with `openssl rand -hex 32`."
        )
    return Secret(key)
