"""Planning and loading the sim engine."""

from dataclasses import replace

from kvferry.engines.plan import DeviceAssignment, Plan
from kvferry.engines.settings import EngineSettings
from kvferry.engines.sim.engine import SimEngine
from kvferry.engines.sim.profile import choose_profile
from kvferry.engines.step_engine import Rank
from kvferry.engines.stream_engine import StreamEngine
from kvferry.models.model import Model, Vocabulary
from kvferry.models.pooling import find_pooling
from kvferry.protocol import block_hashes

_DEFAULT_MAX_TOKENS = 256
"""Made-up text has no natural end."""


def plan(
    model: Model,
    settings: EngineSettings,
    instances: int | None,
    vocabulary: Vocabulary,
    cluster_gpus: int | None = None,
) -> Plan:
    profile = choose_profile(settings)
    assignments = [DeviceAssignment()] * (instances or 2)
    if find_pooling(model, settings.runner):
        return replace(
            Plan.of(model, settings, vocabulary), assignments=assignments, profile=profile
        )
    length = settings.max_model_len or profile.longest
    plan = Plan(model, settings, assignments, vocabulary.size, length, vocabulary=vocabulary)
    return replace(plan, default_max_tokens=_DEFAULT_MAX_TOKENS, profile=profile)


def fingerprint(plan: Plan) -> str:
    assert plan.profile
    if plan.pooling:
        return block_hashes.fingerprint("sim", plan.model.name, plan.pooling)
    return block_hashes.fingerprint(
        "sim", plan.model.name, plan.vocab_size, plan.profile.block_size, *plan.profile.groups
    )


def load(
    plan: Plan, assignment: DeviceAssignment, rank: Rank | None = None
) -> SimEngine | StreamEngine:
    assert plan.profile
    if plan.pooling:
        from kvferry.engines.embedding.sim import sim_embedding_engine  # It imports numpy.

        return sim_embedding_engine(plan, fingerprint(plan))
    return SimEngine(plan.profile, plan.vocab_size, plan.settings)
