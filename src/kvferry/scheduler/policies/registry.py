"""From `--policy` to a policy. Internal."""

from kvferry.config.plugins import load_user_class
from kvferry.protocol.errors import UsageError
from kvferry.scheduler.policies import baselines, peers
from kvferry.scheduler.policies.base import Policy
from kvferry.scheduler.policies.ferry.policy import Ferry
from kvferry.scheduler.settings import SchedulerSettings

BUILT_IN: dict[str, type[Policy]] = {
    "ferry": Ferry,
    "llumnix": baselines.Llumnix,
    "freeness": baselines.Freeness,
    "cache-aware": baselines.CacheAware,
    "least-requests": baselines.LeastRequests,
    "shortest-queue": baselines.ShortestQueue,
    "round-robin": baselines.RoundRobin,
    "dynamo": peers.Dynamo,
    "llm-d": peers.LlmD,
    "llm-d-affinity": peers.LlmDAffinity,
    "sglang": peers.SGLang,
}


def make_policy(name: str, settings: SchedulerSettings) -> Policy:
    return (BUILT_IN.get(name.lower()) or _load_policy(name))(settings)


def _load_policy(name: str) -> type[Policy]:
    if ":" not in name:
        raise UsageError(
            f"--policy must be one of {', '.join(BUILT_IN)}, or a class of your own as "
            f"FILE.py:CLASS or MODULE:CLASS; not {name!r}."
        )
    found: type[Policy] = load_user_class("--policy", name, Policy, "kvferry.policy")
    return found
