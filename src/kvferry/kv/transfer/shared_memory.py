"""Memory that can be shared with a peer. It has no name, so a kill leaves nothing behind."""

import ctypes
import mmap
import os
import weakref
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from kvferry.kv.transfer.backend import CAN_SHARE_MEMORY

_HUGE_PAGE = 2 << 20
_MADV_COLLAPSE = 25
_MAP_FIXED = 0x10


class Region(NamedTuple):
    file: int
    start: int
    size: int


regions: list[Region] = []
"""The shared memory that this process has allocated."""


def allocate(size: int, *, shared: bool) -> memoryview:
    """Uses huge pages where the system has them. Raises `OSError` if `size` can never fit."""
    pages = _private(size)
    if shared and CAN_SHARE_MEMORY:
        os.ftruncate(file := os.memfd_create("kvferry-blocks"), len(pages))
        start = _map_over(pages, file, mmap.PROT_READ | mmap.PROT_WRITE)
        for offset in range(0, len(pages), _HUGE_PAGE):
            pages[offset] = 0  # Only what has a page can be collapsed.
            with suppress(OSError):
                pages.madvise(_MADV_COLLAPSE, offset, _HUGE_PAGE)
        regions.append(region := Region(file, start, size))
        weakref.finalize(pages, _forget, region)
    return memoryview(pages)[:size]


def map_read_only(file: int) -> np.ndarray:
    """Maps a peer's memory, for as long as the array lives."""
    pages = _private(size := os.fstat(file).st_size, mmap.PROT_READ)
    _map_over(pages, file, mmap.PROT_READ)
    return np.frombuffer(pages, np.uint8, size)


def _private(size: int, access: int = mmap.PROT_READ | mmap.PROT_WRITE) -> mmap.mmap:
    pages = mmap.mmap(-1, size + -size % _HUGE_PAGE, mmap.MAP_PRIVATE, access)
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def _map_over(pages: mmap.mmap, file: int, access: int) -> int:
    """Linux aligns a private mapping for huge pages, but not a shared one. So take its place."""
    start = address_of(memoryview(pages))
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    where = ctypes.c_void_p(start), ctypes.c_size_t(len(pages))
    if libc.mmap(*where, access, mmap.MAP_SHARED | _MAP_FIXED, file, ctypes.c_long(0)) != start:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return start


def address_of(view: memoryview) -> int:
    return int(np.asarray(view).ctypes.data)


def _forget(region: Region) -> None:
    regions.remove(region)
    os.close(region.file)
