"""Makes the inputs with which transformers' own forward pass takes an example's images."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from trainready_runtime.backends.images.prefetch import Prefetcher
from trainready_runtime.core.devices import Compute
from trainready_runtime.data.examples import Row
from trainready_runtime.ops.batches import Images
from trainready_runtime.ops.transfers import to_device


class ImageProcessor(Protocol):
    """What the backends need of a model's processor."""

    @property
    def image_token_id(self) -> int: ...

    @property
    def token_type_key(self) -> str | None: ...

    def model_inputs(self, images: Sequence[Any]) -> Mapping[str, Any]: ...


@dataclass(frozen=True)
class ImageSource:
    """Where a backend gets its images' inputs from."""

    processor: ImageProcessor
    cache_folder: Path | None = None  # for a frozen tower's features, if they will be needed again
    largest_pixel_values: int = 0  # of an image in the data; many have that size, as it is the limit

    def pixel_inputs(self, images: Sequence[Any], dtype: torch.dtype) -> dict[str, Any]:
        """Returns the processor's output for the images of one example, on the host."""

        def cast(tensor: Tensor) -> Tensor:
            return tensor.to(dtype) if tensor.is_floating_point() else tensor

        inputs: dict[str, Any] = tree_map_only(Tensor, cast, dict(self.processor.model_inputs(images)))
        return inputs

    def forward_inputs(self, model: Any, tokens: Tensor, pixels: dict[str, Any]) -> dict[str, Any]:
        """Adds to `pixel_inputs` what the model needs to know about one example's tokens [length]."""
        inputs, is_image = dict(pixels), tokens == self.processor.image_token_id
        if key := self.processor.token_type_key:
            inputs[key] = is_image.long()[None]
        if "cross_attention_mask" in inspect.signature(model.forward).parameters:
            inputs["cross_attention_mask"] = _cross_attention_mask(is_image, pixels["aspect_ratio_mask"][0])
        return inputs


class ForwardInputs:
    """Gives a model the images of one example at a time."""

    def __init__(self, model: Any, source: ImageSource, compute: Compute) -> None:
        self.model, self.source, self.compute = model, source, compute
        self._pixels: Prefetcher[Images, dict[str, Any]] = Prefetcher(
            lambda images: source.pixel_inputs(images, compute.dtype)
        )
        self._last: tuple[Images, dict[str, Any]] = (), {}  # both examples of a pair have the same images

    def expect(self, groups: Iterable[Sequence[Row]], *, afterwards: bool = False) -> None:
        self._pixels.expect(filter(None, images_of(groups)), afterwards=afterwards)

    def of(self, tokens: Tensor, images: Images) -> dict[str, Any]:
        """Returns the keyword arguments beside `input_ids`, on the device. `tokens` are on the host."""
        if not images:
            return {}
        if images != self._last[0]:
            self._last = images, self._pixels.get(images)
        inputs = self.source.forward_inputs(self.model, tokens, self._last[1])
        moved: dict[str, Any] = tree_map_only(Tensor, lambda x: to_device(x, self.compute.device), inputs)
        return moved


def images_of(groups: Iterable[Sequence[Row]]) -> list[Images]:
    """Lists each example's images, in the order in which these micro-batches will need them."""
    return [example.images for rows in groups for row in rows for example in row.examples]


def _cross_attention_mask(is_image: Tensor, tiles: Tensor) -> Tensor:
    """Returns [1, tokens, images, tiles], for a model that reads images by cross-attention, as Llama 3.2.

    A token sees the latest run of consecutive images, as far as it has come. `tiles` marks the real tiles.
    """
    begins_run = is_image & ~torch.nn.functional.pad(is_image, (1, -1))
    runs, places = begins_run.cumsum(0), is_image.nonzero()[:, 0]
    sees = (runs[:, None] == runs[places]) & (torch.arange(len(runs))[:, None] >= places)
    return (sees[:, :, None] * tiles)[None]
