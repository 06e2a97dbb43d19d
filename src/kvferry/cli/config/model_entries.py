"""The entries of a config's `models:`, each of which overrides the top level for one model."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields

from kvferry.config.bounds import Text
from kvferry.config.values import Value
from kvferry.engines.settings import EngineName, EngineSettings
from kvferry.models.settings import ModelSettings, NameSettings
from kvferry.protocol.errors import UsageError
from kvferry.scheduler.settings import SizeSettings

Values = Mapping[str, Value]

MODELS_KEY = "models"
_GROUPS = ModelSettings, NameSettings, EngineSettings, SizeSettings
_RESOURCES = "instances", "cpus_per_instance", "gpus_per_instance"
_ENTRY_KEYS = {*(field.name for group in _GROUPS for field in fields(group)), *_RESOURCES}
_NEVER_SHARED = "served_model_name", "lora_modules"
_NOT_FOR_UPSTREAMS = {*(field.name for field in fields(SizeSettings)), *_RESOURCES, "kv_store"}


@dataclass(frozen=True)
class ModelEntry:
    where: str
    """Its file and line."""
    values: Values

    @property
    def names(self) -> tuple[str, ...]:
        return served_names(self.values)

    def over(self, top: Values) -> dict[str, Value]:
        """It inherits only the settings that its engine takes."""
        for name in _NEVER_SHARED:
            if (value := top.get(name)) and value is not self.values.get(name):
                raise UsageError(f"{value.where} is for one model. Put it in its entry.")
        given = self.values.get("engine") or top.get("engine")
        engine = given.parse(EngineName) if given else EngineSettings.engine
        engines = {"torch", "vllm"} if engine == "auto" else {engine}
        unfit = {
            field.name
            for field in fields(EngineSettings)
            if engines.isdisjoint(field.metadata.get("for", engines))
        }
        if engine == "remote":
            unfit |= _NOT_FOR_UPSTREAMS
        return {name: value for name, value in top.items() if name not in unfit} | {**self.values}

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            if str(error).startswith(self.where.rpartition(" ")[0]):  # It has a line of its own.
                raise
            raise UsageError(f"{self.where}: {error}") from None


def served_names(values: Values) -> tuple[str, ...]:
    given = values.get("served_model_name")
    names: tuple[str, ...] = given.parse(tuple[Text, ...]) if given else ()
    return names or (values["model"].parse(Text) if "model" in values else "",)


def check_entries(entries: Sequence[ModelEntry]) -> None:
    taken: dict[str, ModelEntry] = {}
    for entry in entries:
        for name, value in entry.values.items():
            if name not in _ENTRY_KEYS:
                raise UsageError(f"{value.where} is for the whole server. Put it at the top level.")
        if "model" not in entry.values:
            raise UsageError(f"{entry.where}: this entry of `models:` has no `model`.")
        for name in entry.names:
            if (first := taken.setdefault(name, entry)) is not entry:
                raise UsageError(
                    f"{entry.where}: the name {name!r} is taken, at {first.where}. "
                    "Give each model a served-model-name of its own."
                )


def chosen_entry(entries: Sequence[ModelEntry], model: Value | None) -> ModelEntry:
    """For a command that takes one model. MODEL is an entry's served name, or its `model`."""
    fitting = list(entries)
    if model:
        fitting = [entry for entry in entries if model.text in entry.names]
        fitting = fitting or [e for e in entries if e.values["model"].text == model.text]
    if len(fitting) != 1:
        names = ", ".join(entry.names[0] for entry in entries)
        raise UsageError(
            f"This command takes one of the config's `models:`. Give its name as MODEL: {names}."
        )
    return fitting[0]
