"""An engine is planned once, in the server's process, and loaded in each instance's."""

from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Protocol, cast

from kvferry.engines.settings import EngineSettings
from kvferry.engines.urls import upstream_url
from kvferry.models.model import Model, Vocabulary, find_model
from kvferry.models.settings import ModelSettings
from kvferry.protocol.engine import Engine, Rank
from kvferry.protocol.errors import UsageError
from kvferry.protocol.profiles import Profile
from kvferry.protocol.streams import StreamEngine


@dataclass(frozen=True)
class Seat:
    """Where one instance runs, and its share of what is there."""

    devices: tuple[str, ...] = ("cpu",)
    sharers: int = 1
    environment: dict[str, str] = field(default_factory=dict)
    upstream: str | None = None
    """The URL of a server that someone else runs."""
    peers: tuple[str, ...] = field(default=(), compare=False)
    """The other upstreams, which have to serve the same model."""

    @property
    def gpus(self) -> int:
        return sum(device.startswith("cuda") for device in self.devices)

    def __str__(self) -> str:
        return self.upstream or ", ".join(self.devices)


@dataclass(frozen=True)
class Plan:
    model: Model
    settings: EngineSettings
    seats: list[Seat]
    vocab_size: int
    max_model_len: int
    default_max_tokens: int | None = None
    profile: Profile | None = None
    vocabulary: Vocabulary | None = None
    version: str | None = None
    """That of an engine which is installed apart from kvferry."""
    has_weights: bool = False
    spare_seats: list[Seat] = field(default_factory=list)
    """Where more instances could run."""

    def starting_with(self, instances: int) -> "Plan":
        spare = self.seats[instances:] + self.spare_seats
        return replace(self, seats=self.seats[:instances], spare_seats=spare)

    def free_seats(self, taken: list[Seat]) -> list[Seat]:
        free = self.seats + self.spare_seats
        for seat in taken:
            if seat in free:
                free.remove(seat)
        return free

    def on_this_node(self, *, with_weights: bool) -> "Plan":
        """For a machine other than the one that made the plan, which may lack the files."""
        model, vocabulary = self.model.on_this_node(), self.vocabulary
        if with_weights and self.has_weights:
            model.fetch_weights()
        if vocabulary and vocabulary.source:
            source = model if vocabulary.source == self.model else vocabulary.source.on_this_node()
            vocabulary = replace(vocabulary, folder=source.folder)
        return replace(self, model=model, vocabulary=vocabulary)


class EngineKind(Protocol):
    """What the module `kvferry.engines.NAME.kind` provides."""

    def plan(
        self,
        model: Model,
        settings: EngineSettings,
        instances: int | None,
        vocabulary: Vocabulary,
        cluster_gpus: int | None = None,
    ) -> Plan:
        """Settle the defaults, and fetch what is needed. Refuses what it can't do, by name.

        With `cluster_gpus`, the seats are on that many GPUs, and not on this machine's.
        """

    def fingerprint(self, plan: Plan) -> str: ...

    def load(self, plan: Plan, seat: Seat, rank: Rank | None = None) -> Engine | StreamEngine:
        """With a `rank`, it holds only its share of the experts."""


def engine_kind(settings: EngineSettings) -> EngineKind:
    return cast(EngineKind, import_module(f"kvferry.engines.{settings.engine}.kind"))


def plan_for_timing(chosen: ModelSettings, settings: EngineSettings, instances: int | None) -> Plan:
    """Timing steps takes no text, so no tokenizer is loaded."""
    model = find_model(chosen.model, chosen.revision)
    vocabulary = Vocabulary(model.vocab_size or 1, model.folder)
    return engine_kind(settings).plan(model, settings, instances, vocabulary)


def upstream_seat(given: str, taken: list[Seat]) -> Seat:
    url = upstream_url(given)
    if any(seat.upstream == url for seat in taken):
        raise UsageError(f"{url} is an upstream already.")
    return Seat(devices=(), upstream=url, peers=tuple(s.upstream for s in taken if s.upstream))


def added_seat(plan: Plan, taken: list[Seat], upstream: str) -> Seat:
    if not plan.seats[0].upstream:
        raise UsageError(f"Upstreams are for --engine remote, and this is {plan.settings.engine}.")
    return upstream_seat(upstream, taken)
