"""Loading and unloading LoRA adapters. Instances read an adapter once a request names it."""

from kvferry.protocol import control
from kvferry.protocol.errors import CallError, UsageError
from kvferry.supervisor.supervisor import Supervisor

_LONGEST_NAME = 256


def check_adapter_name(name: str) -> None:
    if not 0 < len(name) <= _LONGEST_NAME or not name.isprintable() or name != name.strip():
        raise UsageError(
            f"An adapter's name has 1 to {_LONGEST_NAME} printable characters, "
            "with no space at either end."
        )


async def load_adapter(supervisor: Supervisor, call: control.LoadAdapter) -> str:
    """It has to fit every version of its model."""
    model = supervisor.named_model(call.model)
    try:
        check_adapter_name(call.name)
        _check_unused(supervisor, call, model)
    except UsageError as error:
        raise CallError(400, str(error), param="lora_name") from None
    if not (pools := supervisor.pools_of(model)):
        raise CallError(503, f"{model} hasn't loaded yet.", "not_ready")
    try:
        found = [await supervisor.find_adapter(pool, call.name, call.path) for pool in pools]
        _check_unused(supervisor, call, model)  # Another call may have taken the name meanwhile.
    except UsageError as error:
        raise CallError(400, str(error), param="lora_path") from None
    supervisor.controller.adapters[call.name] = found[0]
    supervisor.bus.record("load", call.name, f"an operator loaded it for {model}")
    await _publish(supervisor, call.name)
    return f"Success: LoRA adapter '{call.name}' added successfully."


async def unload_adapter(supervisor: Supervisor, name: str) -> str:
    """Requests that have begun finish with it."""
    adapters = supervisor.controller.adapters
    if not adapters.pop(name, None):
        message = f"There is no adapter {name!r}. There are: {', '.join(adapters) or 'none'}."
        raise CallError(404, message, "not_found", "lora_name")
    supervisor.bus.record("unload", name, "an operator unloaded it")
    await _publish(supervisor, name)
    return f"Success: LoRA adapter '{name}' removed successfully."


def _check_unused(supervisor: Supervisor, call: control.LoadAdapter, model: str) -> None:
    if call.name in supervisor.served_names():
        raise UsageError(f"{call.name!r} is a model's name. Give the adapter another.")
    loaded = supervisor.controller.adapters.get(call.name)
    if loaded and not (call.replaces and loaded.model == model):
        raise UsageError(
            f"The adapter {call.name!r} is loaded already, for {loaded.model}. "
            "Unload it first, or replace it with load_inplace."
        )


async def _publish(supervisor: Supervisor, name: str) -> None:
    supervisor.on_adapter_changed(name)
    await supervisor.sync_gateways()
