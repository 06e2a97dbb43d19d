"""Which model each request of a simulation asks for, and whose it is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from random import Random

from kvferry.config.bounds import PositiveFloat, Text
from kvferry.config.files import user_path
from kvferry.config.tenants import TenantEntry, read_tenants
from kvferry.config.values import Value
from kvferry.observe.records import Arrival
from kvferry.protocol.errors import UsageError

_NAMES_SHOWN = 20


@dataclass(frozen=True)
class MixSettings:
    tenants: Text | None = None
    """A tenants file, as for serve. Its weights and limits apply to the workload."""

    tenant_mix: Text | None = None
    """How the requests that name no tenant divide among tenants, such as search=9,ads=1. If none
    names one, by default evenly among those of --tenants."""

    model_mix: Text | None = None
    """How the requests that name no model divide among a config's models and adapters, such as
    large=3,small=1. If none names one, by default evenly among the models."""


@dataclass(frozen=True)
class Mix:
    tenants: Mapping[str, TenantEntry] | None = None
    """Without a file, a tenant is only a label."""
    tenant_parts: Mapping[str, float] = field(default_factory=dict)
    model_parts: Mapping[str, float] = field(default_factory=dict)
    served: Sequence[str] = ()
    """The models and adapters, if several. Otherwise one model serves whatever a trace names."""
    seed: int = 0

    @classmethod
    def of(
        cls,
        settings: MixSettings,
        models: Sequence[str],
        adapters: Sequence[str],
        arrivals: Sequence[Arrival],
        seed: int,
    ) -> "Mix":
        served, has_models = [*models, *adapters], len(models) + len(adapters) > 1
        if settings.model_mix and not has_models:
            raise UsageError("--model-mix needs a --config with `models:`, or --lora-modules.")
        model_parts = _parts(settings.model_mix, "--model-mix")
        if has_models:
            named = [arrival.model for arrival in arrivals if arrival.model]
            _check_known([*model_parts, *named], served, "model", "The cluster serves")
            model_parts = model_parts or dict.fromkeys(models[: 1 if named else None], 1)
        tenant_parts, tenants = _parts(settings.tenant_mix, "--tenant-mix"), None
        if settings.tenants:
            tenants = {one.tenant.name: one for one in read_tenants(user_path(settings.tenants))}
            named = [arrival.tenant for arrival in arrivals if arrival.tenant]
            _check_known([*tenant_parts, *named], [*tenants], "tenant", f"{settings.tenants} has")
            tenant_parts = tenant_parts or dict.fromkeys(() if named else tenants, 1)
        return cls(tenants, tenant_parts, model_parts, served if has_models else (), seed)

    def label(self, arrival: Arrival, number: int) -> Arrival:
        """All turns of a session get the same. A tenant asks only for models that it may use."""
        tenant, model = arrival.tenant, arrival.model if self.served else None
        if self.tenant_parts or self.model_parts:
            random = Random(f"{self.seed} {number if arrival.session is None else arrival.session}")
            tenant = tenant or _draw(self.tenant_parts, random)
            allowed = {n: part for n, part in self.model_parts.items() if self._allows(tenant, n)}
            allowed = allowed or {name: 1.0 for name in self.served if self._allows(tenant, name)}
            model = model or _draw(allowed or self.model_parts, random)
        return replace(arrival, model=model, tenant=tenant)

    def entry(self, tenant: str | None) -> TenantEntry | None:
        return self.tenants[tenant] if self.tenants and tenant else None

    def refusal(self, arrival: Arrival) -> str | None:
        """Why a gateway wouldn't let it in."""
        if arrival.model and not self._allows(arrival.tenant, arrival.model):
            return f"The tenant {arrival.tenant!r} may not use the model {arrival.model!r}."
        if (entry := self.entry(arrival.tenant)) and arrival.priority < entry.min_priority:
            return f"Its priority is below the min_priority of the tenant {arrival.tenant!r}."
        return None

    def _allows(self, tenant: str | None, model: str) -> bool:
        entry = self.entry(tenant)
        return not entry or entry.models is None or model in entry.models


def _draw(parts: Mapping[str, float], random: Random) -> str | None:
    return random.choices([*parts], [*parts.values()])[0] if parts else None


def _parts(given: str | None, flag: str) -> dict[str, float]:
    parts: dict[str, float] = {}
    for item in given.split(",") if given else ():
        name, _, part = (text.strip() for text in item.rpartition("="))
        if not name or name in parts:
            raise UsageError(f"{flag} takes NAME=PART once for each, as in a=3,b=1; not {given!r}.")
        parts[name] = Value(part, f"The part of {name} in {flag}").parse(PositiveFloat)
    return parts


def _check_known(names: Sequence[str], known: Sequence[str], kind: str, who_has: str) -> None:
    if unknown := sorted(set(names).difference(known)):
        listed = ", ".join(map(repr, known[:_NAMES_SHOWN])) or "none"
        raise UsageError(f"The workload names the {kind} {unknown[0][:60]!r}. {who_has} {listed}.")
