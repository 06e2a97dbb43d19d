"""Loading libraries, whose objects then live as long as the process."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def loading_for_good() -> Iterator[None]:
    """Looking for garbage among them would slow the start, and later stall streams."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
