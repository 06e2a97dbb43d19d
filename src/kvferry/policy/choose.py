"""From `--policy` to a policy. Internal."""

import importlib
import inspect
import runpy

from kvferry.protocol.errors import UsageError, blaming_input
from kvferry.scheduler import baselines
from kvferry.scheduler.ferry import Ferry
from kvferry.scheduler.policy import Policy
from kvferry.scheduler.settings import SchedulerSettings

BUILT_IN: dict[str, type[Policy]] = {
    "ferry": Ferry,
    "llumnix": baselines.Llumnix,
    "freeness": baselines.Freeness,
    "cache-aware": baselines.CacheAware,
    "least-requests": baselines.LeastRequests,
    "shortest-queue": baselines.ShortestQueue,
    "round-robin": baselines.RoundRobin,
}


def make_policy(name: str, settings: SchedulerSettings) -> Policy:
    return (BUILT_IN.get(name.lower()) or _users_class(name))(settings)


def _users_class(name: str) -> type[Policy]:
    where, _, class_name = name.rpartition(":")
    if not where:
        raise UsageError(
            f"--policy must be one of {', '.join(BUILT_IN)}, or a class of your own as "
            f"FILE.py:CLASS or MODULE:CLASS; not {name!r}."
        )
    with blaming_input(f"Can't load --policy {name}."):
        is_file = where.endswith(".py")
        names = runpy.run_path(where) if is_file else vars(importlib.import_module(where))
    found = names.get(class_name)
    if not (isinstance(found, type) and issubclass(found, Policy)) or inspect.isabstract(found):
        raise UsageError(
            f"--policy {name}: {where} has no class {class_name} that extends "
            "kvferry.policy.Policy and defines `place`."
        )
    return found
