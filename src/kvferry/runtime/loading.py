"""Loading libraries, whose objects then live as long as the process."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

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
