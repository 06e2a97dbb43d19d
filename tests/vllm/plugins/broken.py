"""A scheduler for vLLM that breaks kvferry's connector: in one way for the first, and in another
for the rest."""

import os
from pathlib import Path

from sticky import Sticky

from kvferry.engines.vllm.cache.shards import BlockShards
from kvferry.engines.vllm.connector import Connector


def _fail(*args):
    raise AttributeError("broken on purpose")


def _parts_but_the_first_layers(self, *args, parts=BlockShards._parts):
    return list(parts(self, *args))[1:]


class Broken(Sticky):
    def __init__(self, *args, **kwargs):
        try:
            Path(os.environ["STICKY_FOLDER"], "first").touch(exist_ok=False)
            Connector.bind_kv_cache_manager = _fail
        except FileExistsError:
            BlockShards._parts = _parts_but_the_first_layers
        super().__init__(*args, **kwargs)
