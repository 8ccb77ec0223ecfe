"""How images enter a family's decoder: their features, their positions, and the attention among them."""

from __future__ import annotations

import inspect
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainready_kernels import Operations
from trainready_runtime.core.devices import Compute
from trainready_runtime.core.errors import Failure
from trainready_runtime.ops.batches import Batch
from trainready_runtime.ops.context import Context
from trainready_runtime.ops.image_attention import BidirectionalImages, ImageAttention, ImageRun
from trainready_runtime.ops.transfers import to_device

Grid = tuple[int, ...]


class EncodedImage(NamedTuple):
    features: Tensor  # [tokens, dim], with `dim` more columns for each deepstack layer
    grid: Grid  # the rows and columns of its tokens, in a family whose positions depend on those


def deepstack_name(layer: int) -> str:
    """Names the side tensor with the image features that are added to this layer's output."""
    return f"image features after layer {layer}"


@dataclass(frozen=True)
class PlacedImages:
    """What the images of a packed batch change in a pass."""

    tokens: Tensor  # the batch's, on the host, with the padding token in place of each image token
    indices: Tensor  # of the image tokens
    features: Tensor  # a row for each of those
    rope_positions: Tensor  # [tokens], or [axes, tokens] for multimodal RoPE
    bidirectional: BidirectionalImages | None
    layout: Hashable  # batches with the same lengths and layout have the same positions and attention

    def merge(self, embeds: Tensor, context: Context) -> Tensor:
        """Returns the embeddings with the features in place, and tells `context` of the images."""
        first, *deeper = torch.split(self.features.to(embeds.dtype), embeds.shape[1], 1)
        for layer, features in enumerate(deeper):
            context.side[deepstack_name(layer)] = torch.zeros_like(embeds).index_copy(
                0, self.indices, features
            )
        context.bidirectional = self.bidirectional
        return embeds.index_copy(0, self.indices, first)


@dataclass(frozen=True)
class Vision:
    """The usual case: the tower's features replace the embeddings of the image tokens, and nothing else.

    A family whose images have positions of their own overrides `grid` and `rope_positions`.
    """

    module: Any  # transformers' model without its head, which has `get_image_features`
    attention: ImageAttention | None = None  # None is causal
    deepstack_layers: int = 0  # how many of the first layers get further features added to their output

    host_inputs: ClassVar[tuple[str, ...]] = ()  # those of the tower's inputs that stay on the host

    def prepare(self, operations: Operations, compute: Compute, usual_pixel_values: int) -> None:
        """Lets a family speed up its tower. Kernels may be tuned for images of `usual_pixel_values`."""

    def tower_inputs(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Turns the processor's output for one image into the tower's inputs. A worker thread calls it."""
        names = inspect.signature(self.module.get_image_features).parameters
        return {name: value for name, value in inputs.items() if name in names}

    def features(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Runs the tower and the projector on one image."""
        output = self.module.get_image_features(**inputs, return_dict=True)
        if not self.deepstack_layers:
            return rows_of(output.pooler_output)
        return torch.cat([rows_of(each) for each in (output.pooler_output, *output.deepstack_features)], 1)

    def grid(self, inputs: Mapping[str, Tensor]) -> Grid:
        return ()

    def rope_positions(self, batch: Batch, runs: Sequence[ImageRun], grids: Sequence[Grid]) -> Tensor:
        """Returns the positions that RoPE sees, given each image's grid. It computes on the host."""
        return batch.positions

    def place(self, batch: Batch, images: Sequence[EncodedImage]) -> PlacedImages:
        """Finds the images' places in a batch that is on the host, so that nothing waits for the GPU."""
        config, device = self.module.config, images[0].features.device
        is_image = batch.tokens == config.image_token_id
        indices, features = is_image.nonzero()[:, 0], torch.cat([image.features for image in images])
        if len(indices) != len(features):
            raise Failure(
                f"the processor gave some images {len(indices):,} tokens, and the model {len(features):,}",
                blame="input",
                hint="give the model the processor's files that it was published with",
            )
        runs, grids = _runs(is_image, batch), tuple(image.grid for image in images)
        padding_token = max(config.get_text_config().pad_token_id or 0, 0)  # some give -1 for none
        return PlacedImages(
            tokens=batch.tokens.masked_fill(is_image, padding_token),
            indices=to_device(indices, device),
            features=features,
            rope_positions=to_device(self.rope_positions(batch, runs, grids), device),
            bidirectional=BidirectionalImages(self.attention, runs) if self.attention else None,
            layout=(runs, grids),
        )


def has_tower(model: Any) -> bool:
    """Whether this model of a multimodal type takes images. Its text-only class does not."""
    return hasattr(model.model, "get_image_features") and model.config.vision_config is not None


def rows_of(features: Tensor | Sequence[Tensor]) -> Tensor:
    """Returns features as [tokens, dim]. Models give them whole, by image or by tile."""
    pieces = [features] if isinstance(features, Tensor) else features
    return torch.cat([piece.flatten(0, -2) for piece in pieces])


def _runs(is_image: Tensor, batch: Batch) -> tuple[ImageRun, ...]:
    runs = []
    starts = batch.boundaries.tolist()
    for first, own in zip(starts, torch.split(is_image, list(batch.lengths)), strict=False):
        edges = np.flatnonzero(np.diff(own.numpy(), prepend=False, append=False)) + first
        runs += [ImageRun(first, start, end) for start, end in edges.reshape(-1, 2).tolist()]
    return tuple(runs)
