"""Resizes a picture as a model's own processor does in transformers, and so as in training.

The processors stretch a picture to their size, while llama.cpp pads it with black. It leaves a picture that
already has the size as it is.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from PIL.Image import Image, Resampling

from trainready.llamacpp.gguf_metadata import Metadata
from trainready.llamacpp.projector import Projector

MOST_PIXELS = 4096 * 32**2  # llama.cpp gives a picture at most 4,096 tokens by default
QWEN = ("qwen2vl_merger", "qwen2.5vl_merger", "qwen3vl_merger")

Size = tuple[int, int]
Resize = Callable[[Image], Image]


def resizer_of(projector: Projector, metadata: Metadata) -> Resize:
    """Returns the function from a picture to the one that llama-server should get."""

    def number(key: str, default: int = 0) -> int:
        value = metadata.get(f"clip.vision.{key}")
        return value if isinstance(value, int) else default

    kind = metadata.get("clip.projector_type") or metadata.get("clip.vision.projector_type")
    side, patch = number("image_size"), number("patch_size")
    if kind == "gemma3":
        return lambda picture: picture.resize((side, side), Resampling.BILINEAR)
    if kind == "idefics3":
        return partial(_in_tiles, side, number("preproc_image_size") or projector.image_size or side)
    if kind == "gemma4v" and projector.image_max_tokens:
        size_for = partial(_filling, patch * number("projector.scale_factor", 3), projector.image_max_tokens)
    elif kind in QWEN and projector.image_max_tokens:
        size_for = partial(_within_areas, patch * number("spatial_merge_size", 2), projector)
    else:
        size_for = partial(_scaled_down, projector.image_size)
    return lambda picture: picture.resize(size_for(*picture.size), Resampling.BICUBIC)


def _in_tiles(tile: int, longer_side: int, picture: Image) -> Image:
    """SmolVLM scales the longer side up or down to a set length, and then each side up to whole tiles.

    One step would give a sharper picture than the model was trained on.
    """
    shorter_side = min(picture.size) * longer_side // max(picture.size)
    shorter_side = max(shorter_side + shorter_side % 2, 1)
    is_wide = picture.width >= picture.height
    scaled = (longer_side, shorter_side) if is_wide else (shorter_side, longer_side)
    width, height = (math.ceil(side / tile) * tile for side in scaled)
    return picture.resize(scaled, Resampling.LANCZOS).resize((width, height), Resampling.LANCZOS)


def _filling(token_side: int, tokens: int, width: int, height: int) -> Size:
    """Gemma 4 scales a picture up or down to the largest size that has no more than `tokens`."""
    scale = math.sqrt(tokens * token_side**2 / (width * height))
    columns, rows = (min(max(int(side * scale / token_side), 1), tokens) for side in (width, height))
    return columns * token_side, rows * token_side


def _within_areas(token_side: int, projector: Projector, width: int, height: int) -> Size:
    """Qwen rounds each side to whole tokens, and scales only a picture whose area is out of bounds."""
    most = (projector.image_max_tokens or 0) * token_side**2
    if projector.image_size:
        most = min(most, projector.image_size**2 * min(width, height) // max(width, height))
    most += 1  # keeps float rounding from dropping a whole row of tokens
    least = min((projector.image_min_tokens or 0) * token_side**2, most - 2)

    def scaled(scale: float, rounded: Callable[[float], int]) -> Size:
        columns, rows = (max(rounded(side * scale / token_side), 1) for side in (width, height))
        return columns * token_side, rows * token_side

    size = scaled(1, round)
    if math.prod(size) > most:
        return scaled(math.sqrt(most / (width * height)), math.floor)
    if math.prod(size) < least:
        return scaled(math.sqrt(least / (width * height)), math.ceil)
    return size


def _scaled_down(longer_side: int | None, width: int, height: int) -> Size:
    """For any other projector, llama.cpp chooses the size. This only keeps within the bound of training."""
    bound = longer_side / max(width, height) if longer_side else math.sqrt(MOST_PIXELS / (width * height))
    scale = min(bound, 1)
    return max(round(width * scale), 1), max(round(height * scale), 1)
