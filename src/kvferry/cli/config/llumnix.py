"""Translating the sections of a Llumnix config to our settings."""

import logging
import shlex
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from kvferry.cli.config.llumnix_keys import (
    POLICIES,
    RULES,
    SECTIONS,
    TABLE,
    Combined,
    Same,
    Unsupported,
    Unused,
)
from kvferry.cli.config.model_entries import MODELS_KEY
from kvferry.config.bounds import PositiveInt
from kvferry.config.mapping import read_with_sections
from kvferry.config.values import Value
from kvferry.protocol.errors import UsageError
from kvferry.rpc.addresses import is_loopback

log = logging.getLogger(__name__)

_NEWEST = {key: keys.split()[0] for keys in TABLE for key in keys.split()}
_NEED_RAY = {"output_queue": "rayqueue", "migration_backend": "rayrpc"}
_LEFT_OUT = "Llumnix's default"
_Units = Annotated[int, Meta(ge=-1, le=2**31)]


def read_serve_config(
    path: Path, given: dict[str, Value], keys: Collection[str], types: Mapping[str, type]
) -> dict[str, Value]:
    """Read a file of our `keys` and Llumnix's sections, and log what the sections translate to.

    Our keys override the sections. `types` has the settings that the command uses.
    """
    ours, sections = read_with_sections(path, keys, SECTIONS, RULES, skipped=[MODELS_KEY])
    if not sections:
        return ours
    translation = Translation(sections, ours | given)
    for warning in translation.warnings:
        log.warning("%s", warning)
    values = translation.values
    flags = [_as_flag(name, types[name], values[name]) for name in values if name in types]
    log.info("Llumnix's settings in %s come to: %s", path, " ".join(flags) or "nothing")
    if "policy" in types:
        log.info("%s", translation.describe_policy())
    return values | ours


def _as_flag(name: str, type_: type, value: Value) -> str:
    flag = name.replace("_", "-")
    if type_ is bool:
        return f"--{flag}" if value.parse(bool) else f"--no-{flag}"
    return f"--{flag} {'***' if name.endswith('_key') else shlex.quote(value.text)}"


class Translation:
    """Llumnix's keys as our settings, in `values`, except those that `given` overrides.

    Where one setting implies another, the overriding value decides.
    """

    def __init__(self, sections: Iterable[Mapping[str, Value]], given: Mapping[str, Value]) -> None:
        self.values: dict[str, Value] = {}
        self.warnings: list[str] = []
        self._given = given
        self._keys: dict[str, Value] = {}
        for section in sections:
            for key, value in section.items():
                self._take(key, value)
        self._choose_policy()
        self._choose_pd_roles()
        self._choose_size()
        self._choose_backend()
        self._choose_runtime()
        self._warn_if_exposed()

    def describe_policy(self) -> str:
        if given := self._given.get("policy"):
            return f"The policy is {given.text}, from {given.where}."
        policy = self.values["policy"].text
        migration = "on" if policy == "llumnix" else "off"
        return (
            f"The policy is {policy}, with routine migration {migration}. "
            "For kvferry's own, which migrates, give --policy ferry."
        )

    def _take(self, key: str, value: Value) -> None:
        match rule := RULES[key]:
            case Unused(why):
                self._warn(value, f"has no effect here. {why}")
            case Unsupported(why, default):
                if _plain(value) not in ("", default, shlex.quote(default)):
                    raise UsageError(f"{value.where} isn't supported. {why}")
            case Same() | Combined():
                first = self._keys.setdefault(_NEWEST[key], value)
                is_respelt = isinstance(rule, Combined) and _plain(first) == _plain(value)
                if first.text != value.text and not is_respelt:
                    raise UsageError(f"{value.where} contradicts {first.where}.")
                if isinstance(rule, Same):
                    self._set(rule.setting, rule.spellings.get(_plain(value), value.text), value)

    def _choose_policy(self) -> None:
        self._default("enable_defrag", "false")
        if self._word("migration_load_metric") != "kv_blocks_ratio":  # Any ratio is past -3.
            self._default("migrate_out_threshold", "-3")
        if "policy" in self._given:
            return
        dispatch = self._keys.get("dispatch_policy", Value("load", _LEFT_OUT))
        if (policy := POLICIES.get(_plain(dispatch))) is None:
            choices = ", ".join(POLICIES)
            raise UsageError(f"{dispatch.where} must be one of {choices}; not {dispatch.text!r}.")
        if (migration := self._on("enable_routine_migration")) and policy == "freeness":
            policy = "llumnix"
        elif migration:
            self._warn(migration, "has no effect here unless DISPATCH_POLICY is load.")
        self._set("policy", policy, dispatch)

    def _choose_pd_roles(self) -> None:
        if "disaggregate" in self._given:
            return
        static = [on for key in RULES if key.endswith("pd_disagg") and (on := self._on(key))]
        adaptive = self._on("enable_adaptive_pd")
        if static:
            self._set("disaggregate", "adaptive" if adaptive else "static", static[0])
        elif adaptive:
            raise UsageError(f"{adaptive.where} needs ENABLE_PD_DISAGG.")

    def _choose_size(self) -> None:
        unit = self._parse("unit_size", PositiveInt) or 1
        fewest = unit if self._word("disaggregate") in ("", "off") else 2 * unit
        least, most = self._bound("min_units", unit), self._bound("max_units", unit)
        if scaling := self._on("enable_scaling"):
            if not (most or "max_instances" in self._given):
                raise UsageError(f"{scaling.where} needs MAX_UNITS, or --max-instances.")
            self._set("min_instances", least.text if least else str(fewest), least or scaling)
            if most:
                self._set("max_instances", most.text, most)
        else:
            if most and "instances" not in self.values:  # Llumnix then fills up to it.
                self._set("instances", most.text, most)
                most = None
            for bound in filter(None, (least, most)):
                self._warn(bound, "has no effect here without ENABLE_SCALING.")
        if first := self.values.get("instances"):
            self._fit(first, fewest)

    def _bound(self, key: str, unit: int) -> Value | None:
        """A minimum or maximum of units, converted to instances."""
        value = self._keys.get(key)
        if value is None or (units := value.parse(_Units)) < 1:
            return None
        return replace(value, text=str(units * unit))

    def _fit(self, first: Value, fewest: int) -> None:
        """Llumnix's count is for one node, so it may be fewer than a cluster can be."""
        count = first.parse(PositiveInt)
        fitted = max(count, fewest, self._parse("min_instances", PositiveInt) or 1)
        fitted = min(fitted, self._parse("max_instances", PositiveInt) or fitted)
        if fitted != count:
            self._set("instances", str(fitted), first)
            self._warn(first, f"is {count}, but the other settings call for {fitted}.")
        elif "ray_address" in self._given:
            self._warn(first, "counts the whole cluster's instances here, not each node's.")

    def _choose_backend(self) -> None:
        if simulator := self._on("simulator_mode"):
            self._set("engine", "sim", simulator)
        if simulator and self._word("engine") == "sim":  # Its machine may lack a GPU or RDMA.
            self._drop("migration_backend", "with SIMULATOR_MODE")
        if self._word("migration_backend") == "kvtransfer":
            self._default("kvtransfer_protocol", "rdma")
        else:
            self._drop("kvtransfer_protocol", "unless the backend is kvtransfer")

    def _choose_runtime(self) -> None:
        needing_ray = [
            name
            for name, choice in _NEED_RAY.items()
            if name in self.values and self._word(name) == choice
        ]
        if cause := self._on("launch_ray_cluster") or (needing_ray and self.values[needing_ray[0]]):
            self._set("runtime", "ray", cause)
        if self._word("runtime") == "local":
            for name in needing_ray:
                self._drop(name, "with --runtime local, as it needs Ray")

    def _warn_if_exposed(self) -> None:
        if not (host := self.values.get("host")) or is_loopback(host.text):
            return
        lacks = {
            "api_key": "without API_KEY anyone there can generate",
            "admin_key": "without --admin-key the admin routes are off",
        }
        if effects := [effect for name, effect in lacks.items() if not self._winner(name)]:
            self._warn(host, f"opens the port to the network: {', and '.join(effects)}.")

    def _on(self, key: str) -> Value | None:
        value = self._keys.get(key)
        return value if value and value.parse(bool) else None

    def _winner(self, setting: str) -> Value | None:
        return self._given.get(setting) or self.values.get(setting)

    def _word(self, setting: str) -> str:
        return _plain(value) if (value := self._winner(setting)) else ""

    def _parse(self, setting: str, type_: Any) -> Any:
        return value.parse(type_) if (value := self._winner(setting)) else None

    def _set(self, setting: str, text: str, cause: Value) -> None:
        if setting not in self._given:
            self.values[setting] = replace(cause, text=text)

    def _default(self, setting: str, text: str) -> None:
        if not self._winner(setting):
            self.values[setting] = Value(text, _LEFT_OUT)

    def _drop(self, setting: str, when: str) -> None:
        if value := self.values.pop(setting, None):
            self._warn(value, f"has no effect here {when}.")

    def _warn(self, value: Value, text: str) -> None:
        self.warnings.append(f"{value.where} {text}")


def _plain(value: Value) -> str:
    return value.text.strip().lower()
