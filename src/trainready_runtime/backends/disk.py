"""Streams frozen weights from disk, for models that fit neither in VRAM nor in host memory.

A weight that the checkpoint holds as it is used is read from the checkpoint. Any other, such as one that was
quantised on loading, is written to a scratch file once. Threads read ahead into a few host pages, and only
the main thread queues copies to the device.
"""

from __future__ import annotations

import os
import tempfile
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from trainready_runtime.backends import offload
from trainready_runtime.backends.offload import CopyStreams, OffloadedTensors
from trainready_runtime.backends.schedule import STREAMED_BLOCKS
from trainready_runtime.models.blocks.parts import Part
from trainready_runtime.models.checkpoint import Checkpoint
from trainready_runtime.models.file_ranges import FileRange, checkpoint_ranges
from trainready_runtime.models.loading import meta_model
from trainready_runtime.models.weights import read_model, shard_files

READ_AHEAD_BLOCKS = 2  # whose weights are in the host's pages, or on their way there
THREADS = 4  # an NVMe drive needs several reads under way to reach its rate
_MEASURED_BYTES, _MEASURED_SCRATCH_BYTES = 256 * 2**20, 64 * 2**20


@dataclass(frozen=True)
class _Chunk:
    """At most a page of a file, and the rows of a tensor that it fills."""

    source: FileRange
    target: Tensor

    def values_in(self, page: Tensor) -> Tensor:
        return page[: self.source.bytes].view(self.source.dtype).view(self.target.shape)


class Disk:
    """The files and the reading threads of one PEFT model. Making one starts nothing."""

    def __init__(self, model: Any, folder: Path, scratch: Path, device: torch.device) -> None:
        self.model, self.folder, self.scratch = model, folder, scratch
        self.device = device
        self._threads = ThreadPoolExecutor(THREADS, "read weights")
        self._pages: deque[tuple[Tensor, Any]] = deque()  # each with the event after which it is free

    @cached_property
    def streams(self) -> CopyStreams:
        return CopyStreams(self.device)

    def offload(self, parts: Sequence[Part]) -> DiskTensors:
        """Finds a place on disk for the parts' frozen tensors, which are on the device now."""
        chunks: list[_Chunk] = []
        zeroed: list[Tensor] = []
        others: list[Tensor] = []
        for part in parts:
            if found := self._in_checkpoint(part):
                chunks += found
                zeroed += part.frozen_tensors()
            else:
                others += part.frozen_tensors()
        scratch_file = None
        if others:
            scratch_file, written = self._write(others)
            chunks += written
        return DiskTensors([*zeroed, *others], self, chunks, zeroed, scratch_file)

    def start_read(self, chunk: _Chunk) -> tuple[Tensor, Future[None]]:
        page, free = self._pages.popleft() if self._pages else (self.streams.pages(1)[0], None)

        def read() -> None:
            if free is not None:
                free.synchronize()
            chunk.source.read_into(page)

        return page, self._threads.submit(read)

    def give_back(self, pages: Iterable[Tensor], free: Any = None) -> None:
        self._pages.extend((page, free) for page in pages)

    @cached_property
    def _weight_ranges(self) -> dict[Module, FileRange]:
        """Maps each layer to the place of its `weight` in the checkpoint."""
        base, ranges = self.model.get_base_model(), checkpoint_ranges(self.folder)
        stored_names = Checkpoint(read_model(self.folder), meta_model(base.config)).stored_names
        found = {}
        for name, module in base.named_modules():
            key = stored_names.get(f"{name.removesuffix('.base_layer')}.weight")
            if key in ranges:
                found[module] = ranges[key]
        return found

    def _in_checkpoint(self, part: Part) -> list[_Chunk]:
        """Returns the part's chunks in the checkpoint, but only if they hold exactly what was loaded."""
        chunks: list[_Chunk] = []
        for module, view in part.checkpoint_views():
            source = self._weight_ranges.get(module)
            if not source or source.shape != view.shape:
                return []
            chunks += _chunks(source, view)
        return chunks if all(map(self._is_loaded, chunks)) else []

    def _is_loaded(self, chunk: _Chunk) -> bool:
        page, reading = self.start_read(chunk)
        reading.result()
        same = torch.equal(chunk.values_in(page).to(chunk.target), chunk.target)
        self.give_back([page])
        return same

    def _write(self, tensors: list[Tensor]) -> tuple[Path, list[_Chunk]]:
        storages = {each.data_ptr(): each for each in map(Tensor.untyped_storage, tensors)}
        targets = [offload.bytes_of(storage) for storage in storages.values()]
        self.scratch.mkdir(parents=True, exist_ok=True)
        buffer = torch.empty(offload.PAGE_BYTES, dtype=torch.uint8)  # since numpy would fix a storage's size
        with tempfile.NamedTemporaryFile(dir=self.scratch, prefix="weights-", delete=False) as file:
            for target in targets:
                for piece in torch.split(target, offload.PAGE_BYTES):
                    file.write(buffer[: len(piece)].copy_(piece).numpy().data)
        chunks: list[_Chunk] = []
        path, offset = Path(file.name), 0
        for target in targets:
            chunks += _chunks(FileRange.of(path, offset, torch.uint8, tuple(target.shape)), target)
            offset += len(target)
        return path, chunks


class DiskTensors(OffloadedTensors):
    """Offloaded tensors whose other copy is on disk."""

    def __init__(
        self,
        tensors: list[Tensor],
        disk: Disk,
        chunks: list[_Chunk],
        zeroed: list[Tensor],
        scratch_file: Path | None,
    ) -> None:
        super().__init__(tensors, disk.streams)
        self.disk, self.chunks, self.zeroed, self.scratch_file = disk, chunks, zeroed, scratch_file
        self._reads: list[tuple[Tensor, Future[None]]] = []

    def send(self) -> None:
        """Does nothing, since frozen weights never differ from their files."""

    def start_reading(self) -> None:
        if not self._reads:
            self._reads = [self.disk.start_read(chunk) for chunk in self.chunks]

    def stop_reading(self) -> None:
        """Gives up what was read ahead for a pass that did not come."""
        reads, self._reads = self._reads, []
        wait([reading for _, reading in reads])
        self.disk.give_back(page for page, _ in reads)

    def fetch(self) -> None:
        """Waits for the reading to end, and starts the copy to the device."""
        if self.on_device:
            return
        self.start_reading()
        for _, reading in self._reads:
            reading.result()
        for storage, size in self.storages:
            storage.resize_(size)
        pages = [page for page, _ in self._reads]
        self._copied = self.streams.run(self.streams.to_device, partial(self._fill, pages))
        self.disk.give_back(pages, self._copied)
        self._reads, self.on_device = [], True

    def restore(self) -> None:
        super().restore()
        if self.scratch_file:
            self.scratch_file.unlink()

    def _fill(self, pages: list[Tensor]) -> None:
        device = self.streams.device
        for tensor in self.zeroed:
            tensor.zero_()
        for chunk, page in zip(self.chunks, pages, strict=True):
            # In two steps, since a copy from the host can neither convert nor skip padding on the way.
            chunk.target.copy_(chunk.values_in(page).to(device, non_blocking=device.type == "cuda"))


def read_ahead(coming: Iterable[OffloadedTensors], everything: Iterable[OffloadedTensors]) -> None:
    """Keeps the drive busy with the next blocks that need it, and with no others."""
    wanted: list[DiskTensors] = []
    for turn, each in enumerate(coming):
        if not isinstance(each, DiskTensors) or each in wanted:
            continue
        if not each.on_device:
            wanted.append(each)
        elif turn >= STREAMED_BLOCKS:  # the pass turns back here, and what is needed next is not yet freed
            break
        if len(wanted) == READ_AHEAD_BLOCKS:
            break
    for each in everything:
        if isinstance(each, DiskTensors) and each not in wanted:
            each.stop_reading()
    for each in wanted:
        each.start_reading()


def buffer_bytes(block_bytes: Sequence[int]) -> int:
    """Estimates the host pages for reading blocks of these sizes. A tensor's last page is partly empty."""
    return sum(
        size + min(4 * offload.PAGE_BYTES, 8 * size) for size in sorted(block_bytes)[-READ_AHEAD_BLOCKS:]
    )


class ReadRates(NamedTuple):
    """Bytes a second."""

    drive: float
    cached: float  # from the system's page cache


def measure_read_rates(folder: Path, scratch: Path) -> ReadRates:
    """Measures the checkpoint's drive, or the scratch folder's until the weights are downloaded."""
    files = [path for path in shard_files(folder) if path.is_file()]
    largest = max(files, key=lambda path: path.stat().st_size, default=None)
    if largest and largest.stat().st_size >= _MEASURED_SCRATCH_BYTES:
        return _read_rates(largest)
    scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=scratch) as temporary:
        path = Path(temporary, "random")
        with path.open("wb") as file:
            file.write(os.urandom(_MEASURED_SCRATCH_BYTES))  # a file system may compress anything else
            file.flush()
            os.fsync(file.fileno())
        return _read_rates(path)


def _read_rates(path: Path) -> ReadRates:
    size = min(path.stat().st_size, _MEASURED_BYTES)
    drop_cache = getattr(os, "posix_fadvise", None)  # without it, a cached file makes the drive look faster
    if drop_cache:
        with path.open("rb") as file:
            drop_cache(file.fileno(), 0, size, getattr(os, "POSIX_FADV_DONTNEED"))  # noqa: B009
    source = FileRange.of(path, 0, torch.uint8, (size,))
    pieces = list(source.split(offload.PAGE_BYTES))
    pages = [torch.zeros(offload.PAGE_BYTES, dtype=torch.uint8) for _ in range(THREADS)]

    def read_share(thread: int) -> None:
        for piece in pieces[thread::THREADS]:
            piece.read_into(pages[thread])

    def rate() -> float:
        start = time.perf_counter()
        with ThreadPoolExecutor(THREADS) as threads:
            list(threads.map(read_share, range(THREADS)))
        return size / (time.perf_counter() - start)

    drive = rate()
    return ReadRates(drive, cached=max(drive, rate()))


def _chunks(source: FileRange, target: Tensor) -> Iterator[_Chunk]:
    row = 0
    for piece in source.split(offload.PAGE_BYTES):
        yield _Chunk(piece, target[row : row + piece.shape[0]])
        row += piece.shape[0]
