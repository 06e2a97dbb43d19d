"""The limits that a process inherits."""

import gc
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def raise_open_file_limit() -> None:
    """Each stream takes a file, and the usual limit of 256 or 1,024 is none that was configured."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (10_240, hard):  # macOS refuses its own hard limit
        if wanted > soft:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


_OBJECTS_PER_COLLECTION = 20_000
"""Python's own 700 is less than one step's messages, which would then all be searched and kept."""


@contextmanager
def loading_for_good() -> Iterator[None]:
    """Looking for garbage among them would slow the start, and later stall streams."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
