"""All that a new process is told."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

from kvferry.config.files import user_path
from kvferry.engines.plan import DeviceAssignment, Plan
from kvferry.launcher.settings import ServeSettings
from kvferry.protocol.errors import UsageError
from kvferry.protocol.messages import VERSION, Hello
from kvferry.protocol.types import Unit
from kvferry.rpc.auth import Secret
from kvferry.rpc.socket_file import make_private_folder

RoleName = Literal["instance", "gateway", "scheduler"]

_SHORTEST_SECRET = 16


@dataclass(frozen=True)
class ProcessSpec:
    settings: ServeSettings
    plan: Plan
    fingerprint: str
    made_secret: Secret | None
    """None if each node reads the secret from its own file, so that it never travels."""
    host: str | None
    """Its node's address. None if the cluster is one machine, and links are Unix sockets."""
    folder: str = ""
    """Its own, for sockets. It is made only if there are any."""
    supervisor: str = ""
    role: RoleName = "instance"
    id: str = ""
    index: int = 0
    """Its replacement has the same."""
    assignment: DeviceAssignment = field(default_factory=DeviceAssignment)
    unit: Unit = field(default_factory=Unit)

    @cached_property
    def secret(self) -> Secret:
        return self.made_secret or read_secret(str(self.settings.links.cluster_secret_file))

    @property
    def hello(self) -> Hello:
        return Hello(VERSION, self.fingerprint, self.id)

    @property
    def listens_at(self) -> str:
        return self.host or f"{self.folder}/link"

    def make_folder(self) -> None:
        if not self.host:  # It lies in the server's folder.
            make_private_folder(Path(self.folder).parent)
        make_private_folder(Path(self.folder))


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
