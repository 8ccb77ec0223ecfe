"""Allocates pinned host memory by the tens of gigabytes, which torch's own allocator is slow at."""

from __future__ import annotations

import mmap
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from trainready_runtime.core.imports import is_plain_linux

_THREADS = 4
_never_freed: list[mmap.mmap] = []


def pinned_pages(count: int, size: int, device: torch.device) -> list[Tensor]:
    """Returns tensors of `size` bytes. Raises RuntimeError if the system will not pin that much."""
    if torch.version.hip or not is_plain_linux():
        return [torch.empty(size, dtype=torch.uint8, pin_memory=True) for _ in range(count)]
    # Most of the time goes into page faults. Huge pages make them fewer, and threads take them together.
    with ThreadPoolExecutor(_THREADS) as threads:
        memories = list(threads.map(_touched_memory, [size] * count))
    return [_register(memory, device) for memory in memories]


def _touched_memory(size: int) -> mmap.mmap:
    flags: Any = mmap  # these exist only on Linux
    memory = flags.mmap(-1, size, flags=flags.MAP_PRIVATE | flags.MAP_ANONYMOUS)
    memory.madvise(flags.MADV_DONTFORK)  # a fork would copy every pinned page
    with suppress(OSError):  # a kernel may be built without huge pages
        memory.madvise(flags.MADV_HUGEPAGE)
    torch.frombuffer(memory, dtype=torch.uint8)[:: mmap.PAGESIZE].zero_()
    return memory  # type: ignore[no-any-return]


def _register(memory: mmap.mmap, device: torch.device) -> Tensor:
    page = torch.frombuffer(memory, dtype=torch.uint8)
    with torch.cuda.device(device):
        status = int(_cuda().cudaHostRegister(page.data_ptr(), len(page), 0))
    if status:
        with suppress(RuntimeError):  # CUDA reports the error once more, at the next launch
            torch.ones(1, device=device)
        raise RuntimeError(f"cudaHostRegister failed with error {status}")
    finalizer = weakref.finalize(page.untyped_storage(), _unregister, memory, page.data_ptr(), device)
    finalizer.atexit = False
    return page


def _unregister(memory: mmap.mmap, address: int, device: torch.device) -> None:
    """Runs before the memory is unmapped."""
    if torch.cuda.is_current_stream_capturing():  # the calls below would spoil the capture
        _never_freed.append(memory)
        return
    torch.cuda.synchronize(device)  # a copy may still use it
    _cuda().cudaHostUnregister(address)


def _cuda() -> Any:
    return torch.cuda.cudart()  # type: ignore[no-untyped-call]
