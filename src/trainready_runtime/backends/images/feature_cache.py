"""Keeps a frozen tower's features on disk, so that later epochs need not compute them again."""

from __future__ import annotations

import os
import shutil
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import torch as safetensors
from torch import Tensor

from trainready_runtime.core.storage import rename
from trainready_runtime.models.vision import EncodedImage
from trainready_runtime.ops.transfers import pinned_like

_DISK_SHARE = 0.5  # of what is free at the start; the checkpoints may need the rest


class FeatureCache:
    """One file for each image, in a temporary folder that the processes of one run on a machine share.

    An image that finds no room is simply computed again.
    """

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self._kept_free = (1 - _DISK_SHARE) * shutil.disk_usage(folder).free
        self._arriving: deque[tuple[str, EncodedImage, Any]] = deque()  # each with the event of its copy

    def read(self, digest: str) -> EncodedImage | None:
        """Returns the features on the host, if they are here. Any thread may call it."""
        try:
            stored = safetensors.load((self.folder / digest).read_bytes())
        except OSError:
            return None
        return EncodedImage(stored["features"], tuple(stored["grid"].tolist()))

    def add(self, digest: str, image: EncodedImage) -> None:
        """Starts to store the features. It does not wait for the GPU to compute them."""
        features, event = _start_copy_to_host(image.features)
        self._arriving.append((digest, EncodedImage(features, image.grid), event))
        self.write_arrived()

    def write_arrived(self) -> None:
        """Writes the features whose copy to the host has finished."""
        while self._arriving:
            digest, image, event = self._arriving[0]
            if event is not None and not event.query():
                return
            self._arriving.popleft()
            self._write(digest, image)

    def _write(self, digest: str, image: EncodedImage) -> None:
        staging = self.folder / f"{digest}.{os.getpid()}"
        tensors = {"features": image.features, "grid": torch.tensor(image.grid, dtype=torch.int64)}
        with suppress(OSError):
            try:
                if shutil.disk_usage(self.folder).free - image.features.nbytes > self._kept_free:
                    staging.write_bytes(safetensors.save(tensors))
                    rename(staging, self.folder / digest)
            finally:
                staging.unlink(missing_ok=True)


def _start_copy_to_host(tensor: Tensor) -> tuple[Tensor, Any]:
    """Returns the copy, and the CUDA event after which it may be read. Elsewhere it is ready at once."""
    if not tensor.is_cuda:
        return tensor.cpu(), None
    host = pinned_like(tensor)
    host.copy_(tensor, non_blocking=host.is_pinned())
    return host, torch.cuda.current_stream(tensor.device).record_event()
