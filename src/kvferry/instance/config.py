"""All that an instance's process is told. No other role gets an upstream's or the store's key."""

from msgspec import Struct

from kvferry.engines.plan import DeviceAssignment, Plan
from kvferry.instance.settings import InstanceSettings
from kvferry.kv.store.settings import StoreSettings
from kvferry.kv.transfer.settings import TransferSettings
from kvferry.protocol.types import Pool, Unit
from kvferry.rpc.config import RpcConfig


class InstanceConfig(Struct, frozen=True, tag="instance"):
    rpc: RpcConfig
    plan: Plan
    assignment: DeviceAssignment
    unit: Unit
    rank: int
    instance: InstanceSettings
    transfer: TransferSettings
    store: StoreSettings
    observe: bool
    pool: Pool = Pool()
