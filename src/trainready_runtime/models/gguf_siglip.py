"""The projector files of the families whose tower is SigLIP: SmolVLM (Idefics3) and Gemma 3."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from trainready_runtime.models.gguf import Fused, Transform, shifted
from trainready_runtime.models.gguf_projector import Departure, ProjectorMapping, write_encoder

if TYPE_CHECKING:
    from gguf import GGUFWriter

_SIGLIP_NAMES: Mapping[str, str | Fused] = {
    "embeddings.patch_embedding": "v.patch_embd",
    "embeddings.position_embedding": "v.position_embd",
    "layers.{}.layer_norm1": "v.blk.{}.ln1",
    "layers.{}.self_attn.q_proj": "v.blk.{}.attn_q",
    "layers.{}.self_attn.k_proj": "v.blk.{}.attn_k",
    "layers.{}.self_attn.v_proj": "v.blk.{}.attn_v",
    "layers.{}.self_attn.out_proj": "v.blk.{}.attn_out",
    "layers.{}.layer_norm2": "v.blk.{}.ln2",
    "layers.{}.mlp.fc1": "v.blk.{}.ffn_up",
    "layers.{}.mlp.fc2": "v.blk.{}.ffn_down",
    "post_layernorm": "v.post_ln",
}
_BORDER = "<fake_token_around_image>"
_OVERVIEW = re.compile(f"{_BORDER}<global-img>((?:<image>)+)")


def _write_siglip(writer: GGUFWriter, vision: Any) -> None:
    layers, heads = vision.num_hidden_layers, vision.num_attention_heads
    write_encoder(
        writer, vision, layers=layers, heads=heads, eps=vision.layer_norm_eps, size=vision.image_size
    )


class _BlankLineFirst(Departure):
    description = "puts a blank line before an image of one tile (`--image-size 1024` avoids that)"

    def prompt(self, expanded: str) -> str:
        return _OVERVIEW.sub(r"\n\n\g<0>", expanded)


class _TileAndOverview(Departure):
    description = "shows the model an image of one tile twice (`--image-size 1024` avoids that)"

    def prompt(self, expanded: str) -> str:
        return _OVERVIEW.sub(rf"{_BORDER}<row_1_col_1>\1\n\n\g<0>", expanded)

    def inputs(self, config: Any, inputs: dict[str, Any]) -> dict[str, Any]:
        pixels = {name: value for name, value in inputs.items() if name.startswith("pixel_")}
        return inputs | {name: torch.cat([value, value], dim=1) for name, value in pixels.items()}


class Idefics3(ProjectorMapping):
    """The processor scales an image to a fixed longer side, and gives its tiles and then an overview.

    Where that side fits in one tile it gives the overview alone, which llama.cpp never does exactly.
    """

    kind = "idefics3"
    names: ClassVar[Mapping[str, str | Fused]] = {
        **_SIGLIP_NAMES,
        "connector.modality_projection.proj": "mm.model.fc",
    }

    def write_settings(self, writer: GGUFWriter, config: Any, images: Any) -> None:
        _write_siglip(writer, config.vision_config)
        writer.add_vision_projector_scale_factor(config.scale_factor)
        if self._tiles_across(config, images) > 1:  # without the key, older builds give the overview alone
            writer.add_vision_preproc_image_size(images.size["longest_edge"])

    def token_limits(self, config: Any, images: Any) -> tuple[int, int] | None:
        if self._tiles_across(config, images) > 1:
            return None
        vision = config.vision_config
        one_tile = (vision.image_size // vision.patch_size // config.scale_factor) ** 2
        return one_tile, one_tile  # newer builds would otherwise tile an image at its own size

    def test_size(self, config: Any, images: Any) -> tuple[int, int]:
        tiles, width = self._tiles_across(config, images), images.size["longest_edge"]
        if tiles == 1:
            width = min(width, config.vision_config.image_size)
        return width, width // tiles

    def departures(self, config: Any, images: Any) -> list[Departure]:
        return [_BlankLineFirst(), _TileAndOverview()] if self._tiles_across(config, images) == 1 else []

    def _tiles_across(self, config: Any, images: Any) -> int:
        if not images.do_image_splitting:
            return 1
        return math.ceil(float(images.size["longest_edge"] / config.vision_config.image_size))


class Gemma3(ProjectorMapping):
    kind = "gemma3"
    names: ClassVar[Mapping[str, str | Fused]] = {
        **_SIGLIP_NAMES,
        "multi_modal_projector.mm_soft_emb_norm": "mm.soft_emb_norm",
        "multi_modal_projector.mm_input_projection_weight": "mm.input_projection.weight",
    }
    unused = ("head.",)

    def write_settings(self, writer: GGUFWriter, config: Any, images: Any) -> None:
        vision = config.vision_config
        _write_siglip(writer, vision)
        patches_across = vision.image_size // vision.patch_size
        writer.add_vision_projector_scale_factor(patches_across // math.isqrt(config.mm_tokens_per_image))

    def transforms(self, config: Any, name: str) -> list[Transform]:
        return [shifted(1.0)] if "mm_soft_emb_norm" in name else []  # Gemma's norms multiply by 1 + weight

    def batch_tokens(self, config: Any, images: Any) -> int:
        return int(config.mm_tokens_per_image)

    def test_size(self, config: Any, images: Any) -> tuple[int, int]:
        return config.vision_config.image_size, config.vision_config.image_size
