"""Computes the features of a batch's images for the fast path, where the decoder is ours."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from trainready_kernels import Operations
from trainready_runtime.backends.images.feature_cache import FeatureCache
from trainready_runtime.backends.images.inputs import ImageSource, images_of
from trainready_runtime.backends.images.prefetch import Prefetcher
from trainready_runtime.core.devices import Compute
from trainready_runtime.data.examples import Row
from trainready_runtime.data.images import StoredImage
from trainready_runtime.models.towers import VisionTowers
from trainready_runtime.models.vision import EncodedImage, PlacedImages, Vision
from trainready_runtime.ops.batches import Batch
from trainready_runtime.ops.transfers import to_device


class ImageEncoder:
    """Runs the tower on one image at a time.

    So its memory is that of the largest image, and an image's features do not depend on its micro-batch:
    cached ones are exactly those that would be computed again.
    """

    def __init__(
        self,
        vision: Vision,
        towers: VisionTowers,
        source: ImageSource,
        compute: Compute,
        operations: Operations,
    ) -> None:
        self.vision, self.towers, self.source, self.compute = vision, towers, source, compute
        # Only the forward pass of a tuned kernel is checked.
        vision.prepare(operations, compute, 0 if towers.are_trained else source.largest_pixel_values)
        self.cache = None
        if source.cache_folder and not towers.are_trained:
            self.cache = FeatureCache(source.cache_folder)
        self._loaded = Prefetcher(self._load)
        # A frozen tower's features of the last batch, which a reference model's pass needs too.
        self._recent: dict[str, EncodedImage] = {}

    def expect(self, groups: Iterable[Sequence[Row]], *, afterwards: bool = False) -> None:
        """Starts to load the images of these micro-batches."""
        if self.cache:
            self.cache.write_arrived()
        self._loaded.expect(
            (image for images in images_of(groups) for image in images), afterwards=afterwards
        )

    def place(self, batch: Batch) -> PlacedImages:
        """Encodes the images of a batch that is on the host. Autograd traces a tower that trains."""
        images = [image for own in batch.images for image in own]
        encoded = {each.digest: self._recent[each.digest] for each in images if each.digest in self._recent}
        self._recent = {}
        for image in images:
            if image.digest not in encoded:
                encoded[image.digest] = self._encode(image)
        if not self.towers.are_trained:
            self._recent = encoded
        return self.vision.place(batch, [encoded[image.digest] for image in images])

    def _load(self, image: StoredImage) -> EncodedImage | dict[str, Tensor]:
        """Returns the cached features, or else the tower's inputs. A worker thread may call it."""
        cached = self.cache.read(image.digest) if self.cache else None
        return cached or self.vision.tower_inputs(self.source.pixel_inputs([image], self.compute.dtype))

    def _encode(self, image: StoredImage) -> EncodedImage:
        loaded, device, dtype = self._loaded.get(image), self.compute.device, self.compute.dtype
        if isinstance(loaded, EncodedImage):
            return EncodedImage(to_device(loaded.features, device), loaded.grid)
        inputs = {
            name: value if name in self.vision.host_inputs else to_device(value, device)
            for name, value in loaded.items()
        }
        has_fp32_weights = self.towers.are_trained and dtype != torch.float32
        with torch.autocast(device.type, dtype) if has_fp32_weights else nullcontext():
            encoded = EncodedImage(self.vision.features(inputs).to(dtype), self.vision.grid(loaded))
        if self.cache:
            self.cache.add(image.digest, encoded)
        return encoded
