"""Takes the pages of a memory-mapped checkpoint out of the process, once the engine has copied them."""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections.abc import Iterable
from pathlib import Path

import psutil
from torch import Tensor


class MappedPages:
    """The maps of files that some tensors are views of.

    One live tensor keeps its whole file mapped, and each page that was read counts as the process's memory.
    Released pages stay in the system's file cache, and come back if they are read again. Linux only.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        views = [tensor.detach() for tensor in tensors if tensor.is_cpu]
        self._maps: dict[range, Tensor] = {}  # the tensor keeps the addresses from being reused
        for addresses in _unmodified_maps():
            view = next((each for each in views if each.data_ptr() in addresses), None)
            if view is not None:
                self._maps[addresses] = view

    def release(self) -> None:
        """The caller must not have written to the tensors since this object was made."""
        for addresses in self._maps:
            start, size = ctypes.c_void_p(addresses.start), ctypes.c_size_t(len(addresses))
            if sys.platform == "linux":
                ctypes.CDLL(None).madvise(start, size, mmap.MADV_DONTNEED)


def _unmodified_maps() -> list[range]:
    """Lists the addresses of mapped files, except those whose pages differ from the file's."""
    maps = []
    if sys.platform == "linux":
        for each in psutil.Process().memory_maps(grouped=False):
            if Path(each.path).is_file() and not each.anonymous and not each.swap:
                start, end = each.addr.split("-")
                maps.append(range(int(start, 16), int(end, 16)))
    return maps
