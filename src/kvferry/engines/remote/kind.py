"""Planning and loading the remote engine."""

from dataclasses import replace

from kvferry.engines.plan import DeviceAssignment, Plan, assign_upstream
from kvferry.engines.remote.embeddings import RemoteEmbeddingEngine
from kvferry.engines.remote.engine import RemoteEngine
from kvferry.engines.remote.generation import RemoteGenerationEngine
from kvferry.engines.settings import EngineSettings
from kvferry.engines.step_engine import Rank
from kvferry.models.model import Model, Vocabulary
from kvferry.protocol import block_hashes
from kvferry.protocol.errors import UsageError


def plan(
    model: Model,
    settings: EngineSettings,
    instances: int | None,
    vocabulary: Vocabulary,
    cluster_gpus: int | None = None,
) -> Plan:
    assignments: list[DeviceAssignment] = []
    for url in filter(None, ",".join(settings.upstream).split(",")):
        assignments.append(assign_upstream(url, assignments))
    if not assignments:
        raise UsageError("--engine remote needs an --upstream URL for each server.")
    urls = [assignment.upstream for assignment in assignments if assignment.upstream]
    assignments = [
        replace(s, peers=tuple(url for url in urls if url != s.upstream)) for s in assignments
    ]
    if instances not in (None, len(assignments)):
        raise UsageError(
            f"--instances is {instances}, but --engine remote has one for each --upstream, "
            f"which makes {len(assignments)}."
        )
    if not (key := settings.upstream_api_key or "").isascii() or not key.isprintable():
        raise UsageError("--upstream-api-key has characters that a header can't hold.")
    if not vocabulary.file.exists():
        raise UsageError(
            f"--engine remote needs a tokenizer.json, and {model.name} has none. "
            "Name a copy of its tokenizer that has one, with --tokenizer."
        )
    return replace(Plan.of(model, settings, vocabulary), assignments=assignments)


def fingerprint(plan: Plan) -> str:
    return block_hashes.fingerprint("remote", plan.model.name, *filter(None, [plan.pooling]))


def load(plan: Plan, assignment: DeviceAssignment, rank: Rank | None = None) -> RemoteEngine:
    if plan.pooling:
        return RemoteEmbeddingEngine(plan, assignment)
    unsalted = block_hashes.root_hash(fingerprint(plan), None, None)
    return RemoteGenerationEngine(plan, assignment, unsalted)
