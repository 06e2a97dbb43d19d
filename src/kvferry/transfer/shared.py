"""Memory that other processes can be let into. It has no name, so a kill leaves nothing behind."""

import mmap
import os
import weakref
from contextlib import suppress
from typing import NamedTuple

import numpy as np

CAN_SHARE = hasattr(os, "memfd_create")

_HUGE_PAGE = 2 << 20
_MADV_COLLAPSE = 25


class Region(NamedTuple):
    file: int
    start: int
    size: int


regions: list[Region] = []
"""All that this process has allocated."""


def allocate(size: int, *, shared: bool) -> mmap.mmap:
    """In huge pages, where the system has them. Raises `OSError` if it could never be filled."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)  # Only such a size is checked at once.
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    if not (shared and CAN_SHARE):
        return pages
    os.ftruncate(file := os.memfd_create("kvferry-blocks"), size)
    pages = mmap.mmap(file, size)
    np.frombuffer(pages, np.uint8)[::_HUGE_PAGE] = 0  # Only what has a page can be collapsed.
    with suppress(OSError):
        pages.madvise(_MADV_COLLAPSE)
    regions.append(region := Region(file, address_of(memoryview(pages)), size))
    weakref.finalize(pages, _forget, region)
    return pages


def address_of(view: memoryview) -> int:
    return int(np.asarray(view).ctypes.data)


def _forget(region: Region) -> None:
    regions.remove(region)
    os.close(region.file)
