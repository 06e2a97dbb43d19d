"""What `--engine auto` stands for. It imports no engine, since the choice comes before that."""

import logging
from collections.abc import Callable
from dataclasses import replace

from kvferry.config.files import user_program
from kvferry.engines.settings import EngineSettings
from kvferry.engines.vllm.devices import visible_gpus
from kvferry.protocol.errors import UsageError

log = logging.getLogger(__name__)


def choose_engine(
    settings: EngineSettings,
    cluster_gpus: Callable[[], int | None],
    flag_for_torch: str | None = None,
) -> EngineSettings:
    """`cluster_gpus` may be slow, and gives None if the cluster is this machine.

    `flag_for_torch` is one outside `settings` that was given, and that only torch takes.
    """
    if settings.engine != "auto":
        return settings
    if not (why := _why_not_vllm(settings, cluster_gpus, flag_for_torch)):
        log.info("The engine is vllm, as there are a GPU and a vllm command")
        return settings.with_engine("vllm")
    log.info("The engine is torch, as %s", why)
    try:
        return replace(settings, vllm_command=EngineSettings.vllm_command).with_engine("torch")
    except UsageError as error:
        raise UsageError(f"{error} --engine auto chose torch, as {why}.") from None


def _why_not_vllm(
    settings: EngineSettings, cluster_gpus: Callable[[], int | None], flag_for_torch: str | None
) -> str | None:
    if settings.device == "cpu":
        return "--device is cpu"
    if not user_program(settings.vllm_command):
        return f"there is no program {settings.vllm_command}"
    if not (len(visible_gpus()) if (gpus := cluster_gpus()) is None else gpus):
        return "there is no GPU"
    flag = flag_for_torch or next(iter(settings.given_flags_not_for("vllm")), None)
    return flag and f"vllm doesn't take {flag}"
