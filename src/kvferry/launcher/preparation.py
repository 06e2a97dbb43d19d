"""Steps at the start of `serve`, which the roles that stand alone take too."""

import logging
import os
import tempfile
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace

from kvferry.config.files import user_path
from kvferry.engines.plan import Plan
from kvferry.gateway.chat.formats import ChatFormats
from kvferry.kv.store.registry import checked_url
from kvferry.kv.store.settings import StoreSettings
from kvferry.models.adapter import find_adapter, parse_lora_modules
from kvferry.models.model import Model, find_model
from kvferry.models.settings import ModelSettings
from kvferry.models.tokenizer import Tokenizer
from kvferry.processes import gc_frozen_after
from kvferry.protocol.errors import UsageError
from kvferry.protocol.types import LoraAdapter
from kvferry.rpc.config import read_secret
from kvferry.rpc.settings import LinkSettings
from kvferry.supervisor.adapters import check_adapter_name

log = logging.getLogger(__name__)

_LONGEST_TMPDIR = 64
"""A socket's whole path has room for about 100 bytes."""
_SECRET_VARIABLES = ("API_KEY", "ADMIN_KEY", "UPSTREAM_API_KEY", "KV_STORE", "RESPONSE_STORE")


def hide_secrets() -> None:
    """Each secret reaches the role that needs it in its config, and no process inherits one."""
    for name in _SECRET_VARIABLES:
        os.environ.pop(f"KVFERRY_{name}", None)


def checked_links(settings: LinkSettings) -> LinkSettings:
    if not (file := settings.cluster_secret_file):
        return settings
    read_secret(file := str(user_path(file).absolute()))
    return replace(settings, cluster_secret_file=file)


def checked_kv_store(settings: StoreSettings) -> StoreSettings:
    return replace(settings, kv_store=checked_url(url)) if (url := settings.kv_store) else settings


def load_model(settings: ModelSettings) -> tuple[Model, Tokenizer]:
    model = find_model(settings.model, settings.revision, with_code=settings.trust_remote_code)
    with gc_frozen_after():
        return model, load_tokenizer(model, settings)


def load_tokenizer(model: Model, settings: ModelSettings) -> Tokenizer:
    log.info("Loading the tokenizer of %s", model.name)
    tokenizer = Tokenizer(model, settings)
    ChatFormats(tokenizer, settings).report()
    return tokenizer


def checked_adapter(plan: Plan, model: str, name: str, path: str) -> LoraAdapter:
    """`model` is the served name of the plan's model. It reads the files, and so blocks."""
    engine = plan.settings
    if plan.pooling:
        raise UsageError(f"{model} is an embedding model, and takes no adapters.")
    if engine.engine == "remote":
        raise UsageError(f"{model} is on --engine remote, which takes no adapters.")
    if not engine.takes_adapters:
        raise UsageError(f"{model} takes no adapters. Start it with --enable-lora.")
    max_rank = engine.max_lora_rank if engine.engine == "vllm" else None
    return find_adapter(name, path, plan.model, model, max_rank=max_rank)


def checked_lora_modules(plan: Plan, names: tuple[str, ...]) -> tuple[LoraAdapter, ...]:
    """`names` are the served names of the plan's model."""
    paths = lora_paths(plan.settings.lora_modules, names)
    return tuple(checked_adapter(plan, names[0], name, path) for name, path in paths.items())


def lora_paths(lora_modules: Sequence[str], model_names: Collection[str]) -> dict[str, str]:
    for name in (paths := parse_lora_modules(lora_modules)):
        check_adapter_name(name)
        if name in model_names:
            raise UsageError(f"--lora-modules has {name!r}, which is a model's name.")
    return paths


def make_temp_folder(cleanup: ExitStack) -> str:
    try:
        within = "/tmp" if len(os.fsencode(tempfile.gettempdir())) > _LONGEST_TMPDIR else None
        folder = tempfile.TemporaryDirectory("", "kvferry-", within, ignore_cleanup_errors=True)
    except OSError as error:
        raise UsageError(f"Can't make a temp folder: {error}. Set TMPDIR to another.") from None
    return cleanup.enter_context(folder)
