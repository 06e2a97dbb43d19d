"""Using transformers without importing torch, which takes seconds and hundreds of megabytes.

transformers has no switch for this. It looks for torch once, when it is imported, and if torch is
there, then `AutoTokenizer` imports it. So a copy of transformers is imported while torch is hidden.
That copy can't load a model, so it is kept out of `sys.modules`, and a later import gets its own.
"""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

IMPORT_LOCK = threading.RLock()
"""It is held while torch is hidden. A thread that may be the first to import torch takes it."""

_hidden_copy: dict[str, ModuleType] = {}

logging.getLogger("transformers").addFilter(
    lambda record: not str(record.msg).startswith("PyTorch was not found")
)


@contextmanager
def transformers_without_torch() -> Iterator[None]:
    """If either is imported already, nothing changes."""
    with IMPORT_LOCK:
        if "torch" in sys.modules or "transformers" in sys.modules:
            yield
            return
        sys.modules.update(_hidden_copy)
        sys.modules["torch"] = None  # type: ignore[assignment]  # Python's mark for a missing module
        try:
            yield
        finally:
            del sys.modules["torch"]
            for name in list(sys.modules):
                if name.partition(".")[0] == "transformers":
                    _hidden_copy[name] = sys.modules.pop(name)
