from dataclasses import dataclass, replace
from typing import Annotated, Literal

from msgspec import Meta

from kvferry.config.bounds import NonNegativeFloat, PositiveFloat, PositiveInt, Text
from kvferry.engines.settings import EngineSettings
from kvferry.gateway.response_store.settings import ResponseStoreSettings
from kvferry.gateway.settings import GatewaySettings
from kvferry.gateway.state.settings import RequestSettings
from kvferry.instance.settings import InstanceSettings
from kvferry.kv.store.settings import StoreSettings
from kvferry.kv.transfer.settings import TransferSettings
from kvferry.models.settings import ModelSettings, NameSettings
from kvferry.observe.settings import ObserveSettings, RecordSettings
from kvferry.rpc.settings import LinkSettings
from kvferry.scheduler.scaling import InstanceCounts
from kvferry.scheduler.settings import PolicySettings, SchedulerSettings, SizeSettings


@dataclass(frozen=True)
class ShutdownSettings:
    shutdown_timeout_s: NonNegativeFloat | None = None
    """How long streams get to finish after Ctrl-C or SIGTERM. By default, as long as they take, or
    on an instance that stands alone, the scheduler's --drain-timeout-s. A second signal ends the
    wait."""


@dataclass(frozen=True)
class LifetimeSettings(ShutdownSettings):
    startup_timeout_s: PositiveFloat = 1800.0
    """How long an instance may take to load."""


@dataclass(frozen=True)
class RuntimeSettings(LifetimeSettings):
    instances: PositiveInt | None = None
    """How many instances to run. By default as many as the GPUs hold, one for each upstream, or 2
    on a CPU. With autoscaling it is the fewest, and on GPUs that models share, one unit."""

    gateways: Annotated[int, Meta(gt=0, le=1024)] = 1
    """How many processes serve HTTP. They share the port, and on Ray are spread over the nodes."""

    runtime: Literal["local", "ray"] = "local"
    """Where instances run: in child processes on this machine, or in Ray actors."""

    ray_address: Text | None = None
    """[ray] HOST:PORT of a Ray cluster that this machine belongs to, or auto. By default, kvferry
    starts its own."""

    cpus_per_instance: Annotated[float, Meta(ge=0.01, le=1e6)] | None = None
    """[ray] The CPUs that an instance reserves and uses. By default 1, or a share of the machine if
    kvferry started Ray."""

    gpus_per_instance: Annotated[float, Meta(ge=0.01, le=1e6)] | None = None
    """[ray, models] The GPUs that an instance reserves, such as 0.25 for a quarter of one's memory.
    By default, what its engine uses."""


@dataclass(frozen=True)
class ServeSettings:
    model: ModelSettings
    names: NameSettings
    server: GatewaySettings
    cluster: RuntimeSettings
    size: SizeSettings
    engine: EngineSettings
    policy: PolicySettings
    scheduling: SchedulerSettings
    requests: RequestSettings
    responses: ResponseStoreSettings
    transfer: TransferSettings
    store: StoreSettings
    links: LinkSettings
    instance: InstanceSettings
    logging: RecordSettings
    observing: ObserveSettings

    @property
    def served_names(self) -> tuple[str, ...]:
        return self.names.names_or((self.model.model,))

    def without_disaggregation(self) -> "ServeSettings":
        return replace(self, scheduling=replace(self.scheduling, disaggregate="off"))

    def sizes(self, default: int) -> InstanceCounts:
        return InstanceCounts.of(self.cluster.instances, default, self.size, self.scheduling)
