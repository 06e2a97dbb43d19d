"""The open files that clients can't take, since links and new processes need some too."""

import errno
import os
import resource

_LEAST_RESERVED = 32
_RESERVED_SHARE = 8


def check_file_reserve(any_open_file: int) -> None:
    """Raises `OSError` if the next file would be a reserved one.

    A new file gets the lowest free number, so the reserve is the highest numbers, and nothing has
    to be counted.
    """
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    reserved = min(max(_LEAST_RESERVED, limit // _RESERVED_SHARE), limit // 2)
    os.close(lowest_free := os.dup(any_open_file))
    if limit != resource.RLIM_INFINITY and lowest_free >= limit - reserved:
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
