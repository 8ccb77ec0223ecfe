"""The memory that a kernel can reach: the storages of its tensors, and each workgroup's LDS."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable

import numpy as np

from .arrays import U8, UNSIGNED, Array
from .errors import KernelFault


class Storage:
    """Bytes, read and written as a run of `size` at each of many offsets."""

    def __init__(self, content: Array) -> None:
        self._content = content

    def read(self, offsets: Array, size: int) -> Array:
        """Gives [offset, word]. A word has four bytes, or `size` if that is fewer."""
        words: Array = self._runs(size)[offsets]
        return words

    def write(self, offsets: Array, size: int, words: Array) -> None:
        self._runs(size)[offsets] = words

    def _runs(self, size: int) -> Array:
        """A view with one row for each byte that a run can start at."""
        word = UNSIGNED[min(size, 4)]
        shape = max(len(self._content) - size + 1, 0), size // word.itemsize
        return np.ndarray(shape, word, self._content.data, strides=(1, word.itemsize))


class GlobalMemory(Storage):
    """This process's own memory, so that a tensor's address is its pointer."""

    def __init__(self, spans: Iterable[tuple[int, int]]) -> None:
        """Each span is an address and a size in bytes. Nothing outside them can be reached."""
        self._starts, sizes = np.array(sorted(span for span in spans if span[1])).T
        self._ends = self._starts + sizes
        extent = ctypes.c_uint8 * int(self._ends.max() - self._starts[0])
        super().__init__(np.ctypeslib.as_array(extent.from_address(int(self._starts[0]))))

    def offsets(self, addresses: Array, size: int) -> Array:
        span = np.searchsorted(self._starts, addresses, "right") - 1
        if ((span < 0) | (addresses + size > self._ends[span])).any():
            raise KernelFault("an access outside the storage of every argument")
        offsets: Array = addresses - self._starts[0]
        return offsets


class Lds(Storage):
    """The shared memory of several workgroups. It starts as NaNs, so that reading it too early shows."""

    def __init__(self, groups: int, bytes_each: int) -> None:
        super().__init__(np.full(groups * bytes_each, 0xFF, U8))
        self._bytes_each = bytes_each

    def offsets(self, groups: Array, addresses: Array, size: int) -> Array:
        if (addresses + size > self._bytes_each).any():
            raise KernelFault(f"an access beyond the {self._bytes_each} bytes of LDS")
        offsets: Array = groups * self._bytes_each + addresses
        return offsets
