"""Qwen3-VL: Qwen 3's decoder with multimodal RoPE, and with image features added after its first layers.

RoPE has a position in time, height and width. For text all three are the same. An image's tokens count its
rows and columns, and the text after it goes on from the larger of the two.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from transformers import vision_utils

from trainready_kernels import Operations
from trainready_runtime.core.devices import Compute
from trainready_runtime.models import gguf_qwen_vision, qwen_tower
from trainready_runtime.models.blocks.attention import DEFAULT_ROPE
from trainready_runtime.models.blocks.base import Block, Keepable
from trainready_runtime.models.blocks.mixer import Mixer, MixerBlock
from trainready_runtime.models.blocks.parts import Norm
from trainready_runtime.models.families import llama
from trainready_runtime.models.gguf import GgufMapping, write_mrope
from trainready_runtime.models.spec import TINY, Family, ModelSpec, Rope
from trainready_runtime.models.vision import Grid, Vision, deepstack_name
from trainready_runtime.ops.batches import Batch
from trainready_runtime.ops.context import Context, RopeTables
from trainready_runtime.ops.image_attention import ImageRun

if TYPE_CHECKING:
    from gguf import GGUFWriter


class MultimodalRope(Rope):
    def tables(self, positions: Tensor, like: Tensor) -> dict[str, RopeTables]:
        """`positions` is [tokens] for text, and [3, tokens] with images."""
        return {DEFAULT_ROPE: self.module(like, positions.expand(3, -1)[:, None])}


class QwenVision(Vision):
    # The tower reads the grid in every layer. On the device, each reading would wait for the GPU.
    host_inputs = ("image_grid_thw",)

    def tower_inputs(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Adds what the tower would otherwise derive from the grid, on the grid's device."""
        tower, grid = self.module.visual, inputs["image_grid_thw"]
        indices, weights = vision_utils.get_vision_interpolation_indices_and_weights(
            grid,
            num_grid_per_side=tower.num_grid_per_side,
            mode=tower.interpolation_mode,
            align_corners=tower.interpolation_align_corners,
            spatial_merge_size=tower.spatial_merge_size,
        )
        positions = vision_utils.get_vision_position_ids(grid, tower.spatial_merge_size)
        derived = {"interp_indices": indices, "interp_weights": weights, "position_ids": positions}
        return super().tower_inputs(inputs) | derived

    def prepare(self, operations: Operations, compute: Compute, usual_pixel_values: int) -> None:
        qwen_tower.speed_up(self.module.visual, operations, compute, usual_pixel_values)

    def grid(self, inputs: Mapping[str, Tensor]) -> Grid:
        return tuple((inputs["image_grid_thw"][0, 1:] // self.module.visual.spatial_merge_size).tolist())

    def rope_positions(self, batch: Batch, runs: Sequence[ImageRun], grids: Sequence[Grid]) -> Tensor:
        positions = batch.positions.numpy()[None].repeat(3, 0)
        example_ends = dict(pairwise(batch.boundaries.tolist()))
        for (example_start, start, end), (rows, columns) in zip(runs, grids, strict=True):
            positions[:, start:end] = positions[0, start] + np.indices((1, rows, columns)).reshape(3, -1)
            positions[:, end : example_ends[example_start]] -= rows * columns - max(rows, columns)
        return torch.from_numpy(positions)


class DeepstackMlp(MixerBlock):
    """The MLP's block of a layer. If the batch has image features for that layer, it adds them."""

    def __init__(self, norm: Norm, mixer: Mixer, layer: int) -> None:
        super().__init__(norm, mixer)
        self.side_name = deepstack_name(layer)

    def compute(self, hidden: Tensor, context: Context) -> Tensor:
        out = super().compute(hidden, context)
        return out + context.side[self.side_name] if self.side_name in context.side else out

    def forward(
        self, hidden: Tensor, context: Context, *, save: bool, keep: Collection[Keepable] = ()
    ) -> tuple[Tensor, Any]:
        out, saved = super().forward(hidden, context, save=save, keep=keep)
        if self.side_name in context.side:
            out += context.side[self.side_name].detach()
        return out, saved

    def backward(self, hidden: Tensor, context: Context, saved: Any, grad: Tensor) -> None:
        if self.side_name in context.side:
            context.side_grads[self.side_name] = grad[:, : hidden.shape[1]].clone()
        super().backward(hidden, context, saved, grad)


def blocks(layer: Any, config: Any) -> list[Block]:
    module = layer.self_attn
    q_norm, k_norm = llama.norm(module.q_norm, config), llama.norm(module.k_norm, config)
    attention = llama.attention(module, q_norm=q_norm, k_norm=k_norm)
    mlp = llama.mlp(layer.mlp, config.hidden_act)
    return [
        MixerBlock(llama.norm(layer.input_layernorm, config), attention),
        DeepstackMlp(llama.norm(layer.post_attention_layernorm, config), mlp, module.layer_idx),
    ]


def with_multimodal_rope(spec: ModelSpec) -> ModelSpec:
    """Gives the rotary module three positions for each token, which transformers 5.17 needs even for text."""
    assert spec.rope
    return replace(spec, rope=MultimodalRope(spec.rope.module))


def with_vision(spec: ModelSpec, model: Any, deepstack_layers: int = 0) -> ModelSpec:
    """Adds Qwen's images and their RoPE to the spec of a decoder."""
    vision = QwenVision(model.model, deepstack_layers=deepstack_layers)
    return replace(with_multimodal_rope(spec), vision=vision)


def describe(model: Any) -> ModelSpec:
    deepstack_layers = len(model.config.vision_config.deepstack_visual_indexes)
    return with_vision(llama.describe(model, blocks), model, deepstack_layers)


def tiny_image() -> dict[str, Tensor]:
    """Returns two rows of three tokens."""
    return {"pixel_values": torch.randn(4 * 6, 2 * 3 * 16**2), "image_grid_thw": torch.tensor([[1, 4, 6]])}


class Gguf(GgufMapping):
    def write_settings(self, writer: GGUFWriter, config: Any) -> None:
        super().write_settings(writer, config)
        write_mrope(writer, config.rope_parameters, self.rope_dim(config))

    def write_tower_settings(self, writer: GGUFWriter, whole_config: Any) -> None:
        writer.add_num_deepstack_layers(len(whole_config.vision_config.deepstack_visual_indexes))


_TINY_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
_TINY_VISION = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 1,
    "out_hidden_size": 64,
    "num_position_embeddings": 4,
    "deepstack_visual_indexes": [0],
}
FAMILY = Family(
    title="Qwen3-VL (dense)",
    describe=describe,
    tiny={"qwen3_vl": {"text_config": TINY | {"rope_parameters": _TINY_ROPE}, "vision_config": _TINY_VISION}},
    tiny_image=tiny_image,
    gguf=Gguf("qwen3vl"),
    projector=gguf_qwen_vision.Qwen3Vl(),
)
