"""The projector file of Qwen3-VL and Qwen3.5, which have the same tower."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from trainready_runtime.models.gguf import Fused
from trainready_runtime.models.gguf_projector import Departure, ProjectorMapping, oblong, write_encoder

if TYPE_CHECKING:
    from gguf import GGUFWriter

_NORM_EPS = 1e-6  # fixed in transformers' code
_TEST_TOKENS = 48  # the test image's size, where the limits allow it


class _TwoFrames:
    """The patch embedding spans two frames of a video. llama.cpp has one 2D convolution for each."""

    names = ("v.patch_embd.weight", "v.patch_embd.weight.1")

    def split(self, fused: Tensor) -> Sequence[Tensor]:
        return fused.unbind(2)

    def join(self, parts: list[Tensor]) -> Tensor:
        return torch.stack(parts, dim=2)


class _UnalignedPositions(Departure):
    description = "resizes the tower's position embeddings in another way (newer builds have mended that)"

    @contextmanager
    def patch(self, model: Any, inputs: dict[str, Any]) -> Iterator[None]:
        tower = model.model.visual
        _, height, width = inputs["image_grid_thw"][0].tolist()
        merge, table = tower.spatial_merge_size, tower.pos_embed.weight.float()
        side = math.isqrt(len(table))
        grid = table.T.reshape(1, -1, side, side)
        grid = interpolate(grid, (height, width), mode="bilinear", antialias=True)
        # The tower orders the patches by the squares that it later merges.
        squares = grid.view(-1, height // merge, merge, width // merge, merge).permute(1, 3, 2, 4, 0)
        positions = squares.reshape(height * width, -1)

        def embed(block: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
            return tower.patch_embed(inputs["pixel_values"]) + positions, *arguments[1:]

        with tower.blocks[0].register_forward_pre_hook(embed):
            yield


class Qwen3Vl(ProjectorMapping):
    kind = "qwen3vl_merger"
    names: ClassVar[Mapping[str, str | Fused]] = {
        "patch_embed.proj.weight": _TwoFrames(),
        "patch_embed.proj.bias": "v.patch_embd.bias",
        "pos_embed": "v.position_embd",
        "blocks.{}.norm1": "v.blk.{}.ln1",
        "blocks.{}.attn.qkv": "v.blk.{}.attn_qkv",
        "blocks.{}.attn.proj": "v.blk.{}.attn_out",
        "blocks.{}.norm2": "v.blk.{}.ln2",
        "blocks.{}.mlp.linear_fc1": "v.blk.{}.ffn_up",
        "blocks.{}.mlp.linear_fc2": "v.blk.{}.ffn_down",
        "merger.norm": "v.post_ln",
        "merger.linear_fc1": "mm.0",
        "merger.linear_fc2": "mm.2",
        "deepstack_merger_list.{}.norm": "v.deepstack.{}.norm",
        "deepstack_merger_list.{}.linear_fc1": "v.deepstack.{}.fc1",
        "deepstack_merger_list.{}.linear_fc2": "v.deepstack.{}.fc2",
    }
    test_settings: ClassVar[Mapping[str, Any]] = {"do_resize": False}

    def layer_number(self, config: Any, name: str, number: int) -> int:
        if name.startswith("deepstack"):  # llama.cpp numbers these by the layer that they read
            return int(config.vision_config.deepstack_visual_indexes[number])
        return number

    def write_settings(self, writer: GGUFWriter, config: Any, images: Any) -> None:
        vision = config.vision_config
        size = math.isqrt(vision.num_position_embeddings) * vision.patch_size
        write_encoder(writer, vision, layers=vision.depth, heads=vision.num_heads, eps=_NORM_EPS, size=size)
        writer.add_vision_spatial_merge_size(vision.spatial_merge_size)
        deepstack = getattr(vision, "deepstack_visual_indexes", ())
        writer.add_vision_is_deepstack_layers([layer in deepstack for layer in range(vision.depth)])

    def token_limits(self, config: Any, images: Any) -> tuple[int, int]:
        area = _token_side(config) ** 2
        most = max(1, images.size["longest_edge"] // area)  # Qwen's `size` counts pixels
        return min(most, math.ceil(images.size["shortest_edge"] / area)), most

    def test_size(self, config: Any, images: Any) -> tuple[int, int]:
        least, most = self.token_limits(config, images)
        return oblong(min(max(_TEST_TOKENS, least), most), _token_side(config))

    def departures(self, config: Any, images: Any) -> list[Departure]:
        return [_UnalignedPositions()]


def _token_side(config: Any) -> int:
    """Returns the side, in pixels, of the square that becomes one token."""
    return int(config.vision_config.patch_size * config.vision_config.spatial_merge_size)
