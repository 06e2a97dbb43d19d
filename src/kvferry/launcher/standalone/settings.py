from dataclasses import dataclass
from typing import Literal

from kvferry.config.bounds import NonNegativeFloat, Text
from kvferry.engines.settings import EngineSettings
from kvferry.gateway.response_store.settings import ResponseStoreSettings
from kvferry.gateway.settings import GatewaySettings
from kvferry.gateway.state.settings import RequestSettings
from kvferry.instance.settings import InstanceSettings
from kvferry.kv.store.settings import StoreSettings
from kvferry.kv.transfer.settings import TransferSettings
from kvferry.launcher.settings import LifetimeSettings, ServeSettings, ShutdownSettings
from kvferry.models.settings import ModelSettings, NameSettings
from kvferry.observe.settings import EventSettings, LogSettings, ObserveSettings, RecordSettings
from kvferry.rpc.settings import LinkSettings
from kvferry.scheduler.settings import PolicySettings, SchedulerSettings, SizeSettings, UnitSettings


@dataclass(frozen=True)
class JoinSettings:
    scheduler: tuple[Text, ...] = ()
    """A scheduler's HOST:PORT. Repeat the flag for several. A name stands for all of its
    addresses, and is followed as they change."""


@dataclass(frozen=True)
class ListenSettings:
    listen: Text | None = None
    """The HOST:PORT for the other roles, and for /health, /ready and /metrics. By default a
    scheduler takes 127.0.0.1:7400, and an instance any free port of the address from which it
    reaches the schedulers."""


@dataclass(frozen=True)
class AdvertiseSettings(ListenSettings):
    advertise_address: Text | None = None
    """The HOST or HOST:PORT at which the other roles reach this instance. By default that of
    --listen, or for 0.0.0.0, the address from which it reaches the schedulers."""


@dataclass(frozen=True)
class MemberSettings(UnitSettings):
    pd_role: Literal["auto", "prefill", "decode"] = "auto"
    """[disaggregate] This instance's role. With auto, the scheduler chooses by --pd-ratio."""


@dataclass(frozen=True)
class LeaveSettings(ShutdownSettings):
    shutdown_delay_s: NonNegativeFloat = 5.0
    """How long a gateway goes on accepting requests after SIGTERM has made it unready, so that
    load balancers notice first."""


@dataclass(frozen=True)
class TokenizerSourceSettings:
    model: tuple[Text, ...] = ()
    """Hugging Face names or local folders to read tokenizers from. One is used for a model only if
    its files equal the instances'. Otherwise the files come from an instance."""

    revision: Text | None = None
    """A branch, tag or commit of those that are Hugging Face names."""

    trust_remote_code: bool = False
    """Run the tokenizer code that comes with those. Code is never taken from an instance."""


@dataclass(frozen=True)
class DefaultModelSettings:
    default_model: Text | None = None
    """The served name of the model for requests that name none. By default it is the first in
    alphabetical order."""


@dataclass(frozen=True)
class SchedulerRoleSettings:
    address: ListenSettings
    policy: PolicySettings
    scheduling: SchedulerSettings
    size: SizeSettings
    links: LinkSettings
    logging: LogSettings
    observing: ObserveSettings


@dataclass(frozen=True)
class GatewayRoleSettings:
    cluster: JoinSettings
    tokenizers: TokenizerSourceSettings
    models: DefaultModelSettings
    server: GatewaySettings
    lifetime: LeaveSettings
    requests: RequestSettings
    responses: ResponseStoreSettings
    links: LinkSettings
    logging: RecordSettings
    observing: EventSettings


@dataclass(frozen=True)
class InstanceRoleSettings:
    model: ModelSettings
    names: NameSettings
    cluster: JoinSettings
    address: AdvertiseSettings
    unit: MemberSettings
    lifetime: LifetimeSettings
    engine: EngineSettings
    transfer: TransferSettings
    store: StoreSettings
    links: LinkSettings
    instance: InstanceSettings
    logging: LogSettings
    observing: EventSettings


@dataclass(frozen=True)
class AnyRoleSettings(ServeSettings):
    """The keys of a config that all three share. Each takes its own, and ignores the others."""

    join: JoinSettings
    address: AdvertiseSettings
    unit: MemberSettings
    leave: LeaveSettings
    default: DefaultModelSettings
