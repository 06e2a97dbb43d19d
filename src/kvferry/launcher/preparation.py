"""Steps at the start of `serve`, which the roles that stand alone take too."""

import logging
import os
import tempfile
from contextlib import ExitStack
from dataclasses import replace

from kvferry.config.files import user_path
from kvferry.gateway.chat.formats import ChatFormats
from kvferry.kv.store.registry import checked_url
from kvferry.kv.store.settings import StoreSettings
from kvferry.models.model import Model, find_model
from kvferry.models.settings import ModelSettings
from kvferry.models.tokenizer import Tokenizer
from kvferry.processes import gc_frozen_after
from kvferry.protocol.errors import UsageError
from kvferry.rpc.config import read_secret
from kvferry.rpc.settings import LinkSettings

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
    log.info("Loading the tokenizer")
    with gc_frozen_after():
        tokenizer = Tokenizer(model, settings)
        ChatFormats(tokenizer, settings).report()
    return model, tokenizer


def make_temp_folder(cleanup: ExitStack) -> str:
    try:
        within = "/tmp" if len(os.fsencode(tempfile.gettempdir())) > _LONGEST_TMPDIR else None
        folder = tempfile.TemporaryDirectory("", "kvferry-", within, ignore_cleanup_errors=True)
    except OSError as error:
        raise UsageError(f"Can't make a temp folder: {error}. Set TMPDIR to another.") from None
    return cleanup.enter_context(folder)
