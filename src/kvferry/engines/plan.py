"""An engine is planned once, in the server's process, and loaded in each instance's."""

from dataclasses import dataclass, field
from importlib import import_module
from typing import Protocol, cast

from kvferry.engines.settings import EngineSettings
from kvferry.models.model import Model
from kvferry.protocol.engine import Engine
from kvferry.protocol.profiles import Profile


@dataclass(frozen=True)
class Seat:
    """Where one instance runs, and its share of what is there."""

    device: str = "cpu"
    sharers: int = 1
    environment: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Plan:
    model: Model
    settings: EngineSettings
    seats: list[Seat]
    vocab_size: int
    max_model_len: int
    default_max_tokens: int | None = None
    profile: Profile | None = None


class EngineKind(Protocol):
    """What the module `kvferry.engines.NAME.kind` provides."""

    def plan(
        self, model: Model, settings: EngineSettings, instances: int | None, vocab_size: int
    ) -> Plan:
        """Settle the defaults, and fetch what is needed. Refuses what it can't do, by name."""

    def fingerprint(self, plan: Plan) -> str: ...

    def load(self, plan: Plan, seat: Seat) -> Engine: ...


def engine_kind(settings: EngineSettings) -> EngineKind:
    return cast(EngineKind, import_module(f"kvferry.engines.{settings.engine}.kind"))
