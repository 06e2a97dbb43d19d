"""Planning and loading the sim engine."""

from dataclasses import replace

from kvferry.engines.plan import DeviceAssignment, Plan
from kvferry.engines.settings import EngineSettings
from kvferry.engines.sim.engine import SimEngine
from kvferry.engines.sim.profile import choose_profile
from kvferry.engines.step_engine import Rank
from kvferry.models.model import Model, Vocabulary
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
    length = settings.max_model_len or profile.longest
    assignments = [DeviceAssignment()] * (instances or 2)
    plan = Plan(model, settings, assignments, vocabulary.size, length, vocabulary=vocabulary)
    return replace(plan, default_max_tokens=_DEFAULT_MAX_TOKENS, profile=profile)


def fingerprint(plan: Plan) -> str:
    assert plan.profile
    return block_hashes.fingerprint(
        "sim", plan.model.name, plan.vocab_size, plan.profile.block_size, *plan.profile.groups
    )


def load(plan: Plan, assignment: DeviceAssignment, rank: Rank | None = None) -> SimEngine:
    assert plan.profile
    return SimEngine(plan.profile, plan.vocab_size, plan.settings)
