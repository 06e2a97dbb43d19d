"""Planning and loading the remote engine."""

from dataclasses import replace

from kvferry.engines.plan import Plan, Seat, upstream_seat
from kvferry.engines.remote.engine import RemoteEngine
from kvferry.engines.settings import EngineSettings
from kvferry.models.model import Model, Vocabulary
from kvferry.protocol import keys
from kvferry.protocol.engine import Rank
from kvferry.protocol.errors import UsageError


def plan(
    model: Model,
    settings: EngineSettings,
    instances: int | None,
    vocabulary: Vocabulary,
    cluster_gpus: int | None = None,
) -> Plan:
    seats: list[Seat] = []
    for url in filter(None, ",".join(settings.upstream).split(",")):
        seats.append(upstream_seat(url, seats))
    if not seats:
        raise UsageError("--engine remote needs an --upstream URL for each server.")
    urls = [seat.upstream for seat in seats if seat.upstream]
    seats = [replace(s, peers=tuple(url for url in urls if url != s.upstream)) for s in seats]
    if instances not in (None, len(seats)):
        raise UsageError(
            f"--instances is {instances}, but --engine remote has one for each --upstream, "
            f"which makes {len(seats)}."
        )
    if not (key := settings.upstream_api_key or "").isascii() or not key.isprintable():
        raise UsageError("--upstream-api-key has characters that a header can't hold.")
    if not vocabulary.file.exists():
        raise UsageError(
            f"--engine remote needs a tokenizer.json, and {model.name} has none. "
            "Name a copy of its tokenizer that has one, with --tokenizer."
        )
    size, length = model.vocab_size or vocabulary.size, settings.max_model_len or model.max_length
    return Plan(model, settings, seats, size, length, vocabulary=vocabulary)


def fingerprint(plan: Plan) -> str:
    return keys.fingerprint("remote", plan.model.name)


def load(plan: Plan, seat: Seat, rank: Rank | None = None) -> RemoteEngine:
    return RemoteEngine(plan, seat, keys.root_key(fingerprint(plan), None, None))
