"""Estimates what a run's images cost in memory and time, from the tower's shapes and the largest image."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import Linear

from trainready_runtime.backends.memory import VisionLoad
from trainready_runtime.core.devices import Compute
from trainready_runtime.models.spec import ModelSpec
from trainready_runtime.models.towers import VisionTowers
from trainready_runtime.train.rows import Data

_USUAL_PATCH_SIZE, _USUAL_HEADS = 14, 16  # for a tower whose configuration has other names for these
_BYTES_PER_SCORE = 10  # in attention that is not fused: the score, and fp32 copies for the softmax
_TRAINING_PASSES = 3  # forward, forward again under gradient checkpointing, and backward


@dataclass(frozen=True)
class TowerShape:
    """The sizes of a vision tower with its projector."""

    parameters: int
    layers: int
    hidden: int
    layer_outputs: int  # of the widest layer's linear layers together, for one patch
    heads: int
    patch_values: int  # how many of the processor's pixel values make one patch

    @classmethod
    def of(cls, meta_model: Any) -> TowerShape:
        towers, config = VisionTowers(meta_model), getattr(meta_model.config, "vision_config", None)
        layers = towers.layers() or towers.towers
        linears = [[each for each in layer.modules() if isinstance(each, Linear)] for layer in layers]
        patch_size = _option(config, "patch_size", otherwise=_USUAL_PATCH_SIZE)
        return cls(
            parameters=sum(each.numel() for each in towers.parameters()),
            layers=len(layers),
            hidden=min((each.in_features for own in linears for each in own), default=0),
            layer_outputs=max(sum(each.out_features for each in own) for own in linears),
            heads=_option(config, "num_attention_heads", "num_heads", otherwise=_USUAL_HEADS),
            patch_values=3 * patch_size**2 * _option(config, "temporal_patch_size", otherwise=1),
        )


@dataclass(frozen=True)
class ImageSizes:
    """The sizes of the data's images."""

    pixel_values: int  # that the processor gives for the image with the most tokens
    tiles: int  # of that image, each of which attends to itself alone
    tokens: int  # of that image
    most_in_a_row: int  # tokens
    share: float  # of the training rows' tokens

    @classmethod
    def of(cls, data: Data) -> ImageSizes | None:
        if not data.processor:
            return None
        largest = (corpus.largest_image for corpus in data.corpora if corpus.largest_image)
        image, tokens = max(largest, key=lambda each: each[1])
        inputs = data.processor.model_inputs([image]).values()
        pixels = max((each for each in inputs if isinstance(each, Tensor)), key=Tensor.numel)
        training = data.training
        return cls(
            pixel_values=pixels.numel(),
            tiles=pixels.shape[:-3].numel(),
            tokens=tokens,
            most_in_a_row=max(int(corpus.image_tokens.max()) for corpus in data.corpora),
            share=float(training.corpus.image_tokens[training.indexes].sum() / training.lengths.sum()),
        )


def estimate(
    tower: TowerShape,
    images: ImageSizes,
    spec: ModelSpec | None,
    compute: Compute,
    hidden: int,
    *,
    trained: bool,
) -> VisionLoad:
    """`spec` is None on the generic path, and `hidden` is the decoder's width."""
    itemsize, patches = compute.dtype.itemsize, images.pixel_values // tower.patch_values
    # A layer holds the outputs of its linear layers, and as much again in norms, activations and RoPE.
    patch_bytes = itemsize * (2 * tower.layer_outputs + tower.patch_values)
    if not compute.fused_attention:
        patch_bytes += _BYTES_PER_SCORE * tower.heads * patches // images.tiles
    working_bytes = patches * patch_bytes * (_TRAINING_PASSES if trained else 1)
    if not spec:  # transformers encodes all of a row's images at once
        working_bytes = working_bytes * images.most_in_a_row // images.tokens

    # Features exist by image and joined. Each deepstack layer's also has a side tensor and its gradient.
    deepstack_layers = spec.vision.deepstack_layers if spec and spec.vision else 0
    token_bytes = itemsize * hidden * (2 + 4 * deepstack_layers)
    patches_per_token = patches / images.tokens
    if trained:  # each layer's input, and what the patch embedding and the projector save
        saved = (tower.layers + 4 * (1 + deepstack_layers)) * tower.hidden + tower.patch_values
        token_bytes += int(patches_per_token * itemsize * saved)
    flops = 2 * tower.parameters * patches_per_token * images.share * (_TRAINING_PASSES if trained else 1)
    return VisionLoad(tower.parameters, working_bytes, token_bytes, int(flops))


def _option(config: Any, *names: str, otherwise: int) -> int:
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if isinstance(value, int)), otherwise)
