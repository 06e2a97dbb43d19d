"""Settings that can't go together, refused before any process starts."""

import logging
import re
from collections.abc import Mapping, Sequence

from kvferry.config.plugins import require_extra
from kvferry.engines.plan import Plan
from kvferry.engines.settings import EngineSettings
from kvferry.gateway.http.tls import tls_context
from kvferry.gateway.response_store.location import NEEDS_REDIS, is_on_one_machine
from kvferry.gateway.tenants.keys import ApiKeys
from kvferry.kv.transfer.registry import backend_names, check_backend
from kvferry.launcher.preparation import lora_paths
from kvferry.launcher.settings import ServeSettings
from kvferry.observe.settings import ObserveSettings
from kvferry.protocol.errors import UsageError
from kvferry.rpc.addresses import is_loopback

log = logging.getLogger(__name__)


def check_settings(first: ServeSettings, *others: ServeSettings) -> None:
    """Each is for one model. They differ only in what an entry of `models:` may give."""
    for settings in first, *others:
        check_model(settings)
    _check_adapter_names((first, *others))
    check_observers(first.observing)
    tls_context(first.server)
    ApiKeys(first.server)
    cluster, transfer = first.cluster, first.transfer
    if not others:
        first.sizes(2 * first.size.unit_size)
    for_ray = {
        "--ray-address": cluster.ray_address,
        "--gpus-per-instance": cluster.gpus_per_instance and not others,
        "--output-queue rayqueue": first.links.output_queue == "rayqueue",
        "--migration-backend rayrpc": transfer.migration_backend == "rayrpc",
    }
    if cluster.runtime == "ray":
        require_extra("--runtime ray", "ray", "ray")
    elif flag := next((flag for flag, is_given in for_ray.items() if is_given), None):
        raise UsageError(f"{flag} needs --runtime ray.")
    if transfer.kvtransfer_protocol == "rdma" and "kvtransfer" not in backend_names(transfer):
        raise UsageError("--kvtransfer-protocol rdma needs --migration-backend kvtransfer or auto.")


def check_model(settings: ServeSettings) -> None:
    """What one entry of `models:` can get wrong. Only its files tell whether it disaggregates."""
    settings.engine.check()
    cluster = settings.cluster
    for_own_engines = {
        "--unit-size": settings.size.unit_size > 1,
        "--min-instances": settings.size.min_instances is not None,
        "--max-instances": settings.size.max_instances,
        "--kv-store": settings.store.kv_store,
        "--disaggregate": settings.scheduling.disaggregate != "off",
    }
    check_own_engine_flags(settings.engine, for_own_engines)
    settings.without_disaggregation().sizes(2 * settings.size.unit_size)
    _check_adapter_names([settings])
    if cluster.runtime == "ray" and settings.engine.device.startswith("cuda:"):
        raise UsageError("On Ray, --device can't name a GPU. Use cuda, and cordon the others.")
    if cluster.runtime != "ray" and cluster.cpus_per_instance:
        raise UsageError("--cpus-per-instance needs --runtime ray.")
    if (gpus := cluster.gpus_per_instance or 0) > 1 and gpus % 1:
        raise UsageError(f"--gpus-per-instance is {gpus:g}. Above 1 it must be a whole number.")


def _check_adapter_names(models: Sequence[ServeSettings]) -> None:
    model_names = {name for one in models for name in one.served_names}
    names = [name for one in models for name in lora_paths(one.engine.lora_modules, model_names)]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise UsageError(f"--lora-modules has {twice!r}, which is another adapter's name.")


def check_own_engine_flags(engine: EngineSettings, flags: Mapping[str, object]) -> None:
    """`flags` say of each whether it was given."""
    if engine.engine == "remote" and (flag := next(filter(flags.get, flags), None)):
        raise UsageError(
            f"{flag} isn't for --engine remote: each upstream stands alone, and keeps its KV."
        )


def check_plan(settings: ServeSettings, plan: Plan, machines: int) -> None:
    """Each instance checks its own machine again."""
    transfer, assignment = settings.transfer, plan.assignments[0]
    sizes, room = (
        settings.sizes(len(plan.assignments)),
        len(plan.assignments) + len(plan.spare_assignments),
    )
    if assignment.gpus and sizes.most > room and settings.cluster.runtime == "local":
        raise UsageError(f"--max-instances is {sizes.most}, and this machine's GPUs hold {room}.")
    has_ranks = settings.engine.enable_expert_parallel and sizes.unit > 1
    if (
        has_ranks
        and settings.engine.engine == "vllm"
        and assignment.gpus
        and assignment.sharers > 1
    ):
        raise UsageError("vLLM's ranks can't share a GPU. Use fewer --instances.")
    if transfer.migration_backend == "shm" and machines > 1:
        raise UsageError(
            f"--migration-backend shm works within a machine, and the cluster has {machines}. "
            "Use auto, which takes shm where it can."
        )
    if transfer.migration_backend == "nccl" and assignment.gpus:
        if plan.settings.engine != "torch":
            raise UsageError(
                f"--migration-backend nccl is for --engine torch. The blocks of "
                f"{plan.settings.engine} pass through host memory, so use shm or tcp."
            )
        if assignment.sharers > 1:
            raise UsageError(
                "--migration-backend nccl needs a GPU for each instance. Use fewer --instances."
            )
    _check_response_store(settings, machines)
    for name in backend_names(transfer):
        check_backend(name, transfer, next(iter(assignment.devices), "cpu"), is_here=machines == 1)


def _check_response_store(settings: ServeSettings, machines: int) -> None:
    """Without the flag it starts, since its clients may never use stored responses."""
    are_spread = min(machines, settings.cluster.gateways) > 1
    if (
        are_spread
        and not is_loopback(settings.server.host)
        and is_on_one_machine(settings.responses)
    ):
        if settings.responses.response_store:
            raise UsageError(f"An SQLite --response-store is for one machine. {NEEDS_REDIS}.")
        log.warning("Gateways on other nodes will refuse to store responses. %s.", NEEDS_REDIS)


def check_observers(settings: ObserveSettings) -> None:
    url = settings.otlp_traces_endpoint
    if (url or settings.observer) and not settings.observe:
        raise UsageError("With --no-observe, there would be no events to trace or observe.")
    if url:
        if not re.fullmatch(r"https?://([\w.-]+|\[[\da-fA-F:]+])(:\d{1,5})?(/\S*)?", url):
            raise UsageError(
                "--otlp-traces-endpoint must be a collector's HTTP URL, such as "
                "http://127.0.0.1:4318. Credentials go in OTEL_EXPORTER_OTLP_HEADERS, and "
                "OTLP over gRPC isn't supported."
            )
        require_extra("--otlp-traces-endpoint", "opentelemetry.exporter.otlp.proto.http", "otel")
