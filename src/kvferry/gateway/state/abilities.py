"""What a request's fields mean for where it may run."""

from collections.abc import Mapping

from kvferry.gateway.state.attempts import Request
from kvferry.protocol.types import InstanceInfo, SamplingParams, api_field_names


def why_unsupported(request: Request, instances: Mapping[str, InstanceInfo]) -> str | None:
    """It may have to go on anywhere, and its fate shouldn't depend on where it lands first."""
    needs = request.sampling.needs()
    if request.cache_salt:
        needs.add("cache_salt")
    for id, instance in instances.items() if needs else ():
        if lacking := needs - instance.capacity.abilities:
            return f"This server's engine doesn't support {api_field_names(lacking)}, on {id}."
    return None


def is_non_migratable(sampling: SamplingParams, instance: InstanceInfo) -> bool:
    """Whether a request that has begun there moves only if it must."""
    has_state = bool(sampling.json_form or sampling.presence_penalty)
    return has_state and "resumes" not in instance.capacity.abilities
