"""Moves tensors between VRAM and host memory. The copies overlap the GPU's work, on streams of their own."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from trainready_runtime.backends.pinned import pinned_pages

# torch rounds each pinned allocation up to a power of two, so host memory is taken in pages of such a size.
PAGE_BYTES = 16 * 2**20


def bytes_of(storage: torch.UntypedStorage) -> Tensor:
    """Returns a tensor of bytes that covers a whole storage."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class CopyStreams:
    """One stream in each direction, and a pool of host pages. Off CUDA and ROCm, copies are synchronous."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.pinned = device, device.type == "cuda"
        self.to_host, self.to_device = self._new_stream(), self._new_stream()
        self.free_pages: list[Tensor] = []

    def pages(self, count: int) -> list[Tensor]:
        if count > len(self.free_pages):
            self.free_pages += self._new_pages(count - len(self.free_pages))
        return [self.free_pages.pop() for _ in range(count)]

    def copy(self, stream: Any, pairs: Iterable[tuple[Tensor, Tensor]]) -> Any:
        """Copies each (target, source) as `run` does."""

        def copy_all() -> None:
            for target, source in pairs:
                target.copy_(source, non_blocking=stream is not None)

        return self.run(stream, copy_all)

    def run(self, stream: Any, work: Callable[[], None]) -> Any:
        """Runs `work` on a stream, after the work queued so far. Returns the event that marks its end."""
        if stream is None:
            work()
            return None
        stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(stream):
            work()
            return stream.record_event()

    def _new_pages(self, count: int) -> list[Tensor]:
        if self.pinned:
            try:
                return pinned_pages(count, PAGE_BYTES, self.device)
            except RuntimeError:  # Windows and WSL limit pinned memory; pageable memory is only slower
                self.pinned = False
        return [torch.empty(PAGE_BYTES, dtype=torch.uint8) for _ in range(count)]

    def _new_stream(self) -> Any:
        return torch.cuda.Stream(self.device) if self.pinned else None  # type: ignore[no-untyped-call]


class OffloadedTensors:
    """Tensors that move together.

    Their storages are emptied and refilled in place, so every view of them stays valid, autograd's too.
    Storages that back a tensor in `but` are left alone.
    """

    def __init__(self, tensors: Iterable[Tensor], streams: CopyStreams, but: Iterable[Tensor] = ()) -> None:
        storages = {each.data_ptr(): each for each in map(Tensor.untyped_storage, tensors)}
        for tensor in but:
            storages.pop(tensor.untyped_storage().data_ptr(), None)
        self.storages = [(storage, storage.nbytes()) for storage in storages.values()]
        self.bytes = sum(size for _, size in self.storages)
        self.streams, self.on_device = streams, True
        self.pages: list[Tensor] = []
        self._pieces: list[tuple[Tensor, Tensor]] = []  # from `_pairs`, which takes as long as queueing them
        self._copied: Any = None

    def send(self) -> None:
        """Starts the copy to the host, unless there is one already."""
        if not self.pages:
            self.pages = self.streams.pages(-(-self.bytes // PAGE_BYTES))
            self._pieces = self._pairs()
            self._copied = self.streams.copy(self.streams.to_host, self._pieces)

    def release(self) -> None:
        """Frees the VRAM, once the host has a copy."""
        if self.on_device:
            self.send()
            self.wait()  # only then may the allocator give the memory to later work
            for storage, _ in self.storages:
                storage.resize_(0)
            self.on_device = False

    def fetch(self) -> None:
        """Starts the copy back to the device."""
        if not self.on_device:
            for storage, size in self.storages:
                storage.resize_(size)
            pairs = [(own, page) for page, own in self._pieces]
            self._copied = self.streams.copy(self.streams.to_device, pairs)
            self.on_device = True

    def wait(self) -> None:
        """Makes the GPU's later work wait for the last copy. The host does not wait."""
        if self._copied is not None:
            self._copied.wait(torch.cuda.current_stream(self.streams.device))
            self._copied = None

    def restore(self) -> None:
        """Brings the tensors back for good, and returns the host pages to the pool."""
        self.fetch()
        self.wait()
        self.streams.free_pages += self.pages
        self.pages, self._pieces = [], []

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Pairs each slice of a host page with the bytes of a storage that it holds."""
        pairs, offset = [], 0
        for storage, size in self.storages:
            own, done = bytes_of(storage), 0
            while done < size:
                page, start = divmod(offset, PAGE_BYTES)
                count = min(size - done, PAGE_BYTES - start)
                pairs.append((self.pages[page][start : start + count], own[done : done + count]))
                done, offset = done + count, offset + count
        return pairs
