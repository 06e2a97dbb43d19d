"""All that a gateway's process is told. No other role gets the API keys or the store's URL."""

from msgspec import Struct

from kvferry.engines.plan import Plan
from kvferry.gateway.response_store.settings import ResponseStoreSettings
from kvferry.gateway.settings import GatewaySettings
from kvferry.gateway.state.settings import RequestSettings
from kvferry.models.settings import ModelSettings
from kvferry.rpc.config import RpcConfig


class ModelConfig(Struct, frozen=True):
    """What a gateway is told of each pool."""

    names: tuple[str, ...]
    settings: ModelSettings
    plan: Plan
    """Its limits and its model, without the engine's settings or devices."""


class GatewayConfig(Struct, frozen=True, tag="gateway"):
    rpc: RpcConfig
    server: GatewaySettings
    requests: RequestSettings
    observe: bool
    records: tuple[str, int] | None
    """With --records, the policy and the number of instances that each record names."""
    responses: ResponseStoreSettings
    store_folder: str | None
    """For the default response store. None on another machine than the supervisor's."""
    shares_store: bool = True
    """Whether the cluster's other gateways have the same response store."""
    is_elsewhere: bool = False
    """On another machine than the supervisor's, it first fetches the files that it lacks."""
