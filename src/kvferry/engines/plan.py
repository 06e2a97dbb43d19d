"""An engine is planned once, in the server's process, and loaded in each instance's."""

from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Protocol, cast

from kvferry.engines.settings import EngineSettings
from kvferry.engines.sim.profile import Profile
from kvferry.engines.step_engine import Engine, Rank
from kvferry.engines.stream_engine import StreamEngine
from kvferry.engines.urls import upstream_url
from kvferry.models.model import Model, Vocabulary, find_model
from kvferry.models.settings import ModelSettings
from kvferry.protocol.errors import UsageError


@dataclass(frozen=True)
class DeviceAssignment:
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
    assignments: list[DeviceAssignment]
    vocab_size: int
    max_model_len: int
    default_max_tokens: int | None = None
    profile: Profile | None = None
    vocabulary: Vocabulary | None = None
    version: str | None = None
    """That of an engine which is installed apart from kvferry."""
    has_weights: bool = False
    spare_assignments: list[DeviceAssignment] = field(default_factory=list)
    """Where more instances could run."""

    def starting_with(self, instances: int) -> "Plan":
        spare = self.assignments[instances:] + self.spare_assignments
        return replace(self, assignments=self.assignments[:instances], spare_assignments=spare)

    def free_assignments(self, taken: list[DeviceAssignment]) -> list[DeviceAssignment]:
        free = self.assignments + self.spare_assignments
        for assignment in taken:
            if assignment in free:
                free.remove(assignment)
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

    def load(
        self, plan: Plan, assignment: DeviceAssignment, rank: Rank | None = None
    ) -> Engine | StreamEngine:
        """With a `rank`, it holds only its share of the experts."""


def engine_kind(settings: EngineSettings) -> EngineKind:
    return cast(EngineKind, import_module(f"kvferry.engines.{settings.engine}.kind"))


def plan_for_timing(chosen: ModelSettings, settings: EngineSettings, instances: int | None) -> Plan:
    """Timing steps takes no text, so no tokenizer is loaded."""
    model = find_model(chosen.model, chosen.revision)
    vocabulary = Vocabulary(model.vocab_size or 1, model.folder)
    return engine_kind(settings).plan(model, settings, instances, vocabulary)


def assign_upstream(given: str, taken: list[DeviceAssignment]) -> DeviceAssignment:
    url = upstream_url(given)
    if any(assignment.upstream == url for assignment in taken):
        raise UsageError(f"{url} is an upstream already.")
    return DeviceAssignment(
        devices=(), upstream=url, peers=tuple(s.upstream for s in taken if s.upstream)
    )


def assign_added_upstream(
    plan: Plan, taken: list[DeviceAssignment], upstream: str
) -> DeviceAssignment:
    if not plan.assignments[0].upstream:
        raise UsageError(f"Upstreams are for --engine remote, and this is {plan.settings.engine}.")
    return assign_upstream(upstream, taken)
