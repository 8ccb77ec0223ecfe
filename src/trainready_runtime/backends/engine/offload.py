"""Tensors that wait in host memory. The copies run beside the GPU's work, on streams of their own."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

# torch rounds pinned memory up to a power of two, so it is taken in pages that are one.
PAGE_BYTES = 16 * 2**20


class CopyStreams:
    """A stream each way, and host pages to reuse. Where there are no streams, copies happen at once."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.pinned = device, device.type == "cuda"
        self.outward, self.inward = (torch.cuda.Stream(device) if self.pinned else None for _ in range(2))  # type: ignore[no-untyped-call]
        self.free_pages: list[Tensor] = []

    def page(self) -> Tensor:
        if self.free_pages:
            return self.free_pages.pop()
        try:
            return torch.empty(PAGE_BYTES, dtype=torch.uint8, pin_memory=self.pinned)
        except RuntimeError:  # Windows and WSL pin only so much; ordinary memory is slower, and as right
            if not self.pinned:
                raise
            self.pinned = False
            return self.page()

    def copy(self, stream: Any, pairs: Iterable[tuple[Tensor, Tensor]]) -> Any:
        """Starts after the work queued so far. Returns the event of its end."""
        if stream is None:
            for target, source in pairs:
                target.copy_(source)
            return None
        stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
            return stream.record_event()


class OffloadedTensors:
    """It empties and refills the tensors' storage, so every view of them, autograd's too, stays valid."""

    def __init__(self, tensors: Iterable[Tensor], lane: CopyStreams) -> None:
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
        self.storages = [(storage, storage.nbytes()) for storage in storages.values()]
        self.bytes = sum(size for _, size in self.storages)
        self.lane, self.here = lane, True
        self.pages: list[Tensor] = []
        self._copied: Any = None

    def send(self) -> None:
        if not self.pages:
            self.pages = [self.lane.page() for _ in range(-(-self.bytes // PAGE_BYTES))]
            self._copied = self.lane.copy(self.lane.outward, self._pairs())

    def release(self) -> None:
        if self.here:
            self.send()
            self.wait()  # after which the allocator may give the memory to later work
            for storage, _ in self.storages:
                storage.resize_(0)
            self.here = False

    def fetch(self) -> None:
        if not self.here:
            for storage, size in self.storages:
                storage.resize_(size)
            self._copied = self.lane.copy(self.lane.inward, [(own, page) for page, own in self._pairs()])
            self.here = True

    def wait(self) -> None:
        """The GPU waits, not the host."""
        if self._copied is not None:
            self._copied.wait(torch.cuda.current_stream(self.lane.device))
            self._copied = None

    def unwrap(self) -> None:
        self.fetch()
        self.wait()
        self.lane.free_pages += self.pages
        self.pages = []

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Each stretch of a page, with the bytes that it stands for."""
        pairs, place = [], 0
        for storage, size in self.storages:
            own, done = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage), 0
            while done < size:
                page, start = divmod(place, PAGE_BYTES)
                count = min(size - done, PAGE_BYTES - start)
                pairs.append((self.pages[page][start : start + count], own[done : done + count]))
                done, place = done + count, place + count
        return pairs
