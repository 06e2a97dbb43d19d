"""The limits that a process inherits."""

import resource
from contextlib import suppress


def raise_open_file_limit() -> None:
    """Each stream takes a file, and the usual limit of 256 or 1,024 is none that was configured."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (10_240, hard):  # macOS refuses its own hard limit
        if wanted > soft:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
