"""How many GPUs this machine has, found without importing an engine."""

from kvferry.engines.vllm.devices import visible_gpus


def count_gpus() -> int:
    return len(visible_gpus())
