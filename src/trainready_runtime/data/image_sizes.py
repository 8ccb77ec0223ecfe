"""Turns `--image-size` into the settings of a model's own image processor.

Processors scale images in a few different ways, and some scale them up, so a smaller input alone would bound
nothing. Settings can also be saved, so that a trained model later sees images as it did in training.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

_DEFAULT_SIZE = 1024
_SMALLEST_DEFAULT = 256  # a lack of memory does not lower the size any further


class Sizing:
    """For a processor with no setting that we know. Images are scaled down before it sees them."""

    shrinks_first = True

    def __init__(self, size: int) -> None:
        self.size = size  # the bound in force, which may be rounded from the one that was asked for

    def settings(self) -> dict[str, Any]:
        """Returns the changes to the image processor's config."""
        return {}

    def settings_to_save(self) -> dict[str, Any]:
        return self.settings()

    def settings_for(self, width: int, height: int) -> dict[str, Any]:
        """Returns further settings for this one image."""
        return {}

    def see(self, width: int, height: int) -> None:
        """Notes an image that is in the data."""

    def token_key(self, width: int, height: int) -> Hashable:
        """Returns a value that is equal for images with the same tokens."""
        return width, height

    def smaller_size(self) -> int | None:
        """Returns the next size to try when memory is short, if there is one."""
        smaller = self.size * 3 // 4 // 64 * 64
        return smaller if smaller >= _SMALLEST_DEFAULT else None


class FixedSize(Sizing):
    """Every image becomes the same number of tokens, as in Gemma 3. Scaling it down would only blur it."""

    shrinks_first = False

    def token_key(self, width: int, height: int) -> Hashable:
        return None

    def smaller_size(self) -> int | None:
        return None


class Tiles(Sizing):
    """Idefics3 and SmolVLM scale the longer side up or down to a set length, and cut the image into tiles."""

    shrinks_first = False
    _MOST_TILES = 4  # along one side, as in their pretraining

    def __init__(self, size: int, image_processor: Any) -> None:
        self._image_processor = image_processor
        self._tile = int(image_processor.max_image_size["longest_edge"])
        most = max(image_processor.size["longest_edge"] // self._tile, self._MOST_TILES)
        tiles = (
            min(size // self._tile, most)
            if image_processor.do_image_splitting
            else min(size // self._tile, 1)
        )
        super().__init__(tiles * self._tile or size)  # a part of a tile would be scaled up to a whole one

    def settings(self) -> dict[str, Any]:
        return {"size": {"longest_edge": self.size}}

    def token_key(self, width: int, height: int) -> Hashable:
        return tuple(self._image_processor.get_number_of_image_patches(height, width, self.settings()))

    def smaller_size(self) -> int | None:
        return self.size - self._tile if self.size > self._tile else None


class TokenBudget(Sizing):
    """Gemma 4 scales every image to the area of one of a few token budgets. The size is that of a square."""

    shrinks_first = False
    _BUDGETS = (70, 140, 280, 560, 1120)

    def __init__(self, size: int, image_processor: Any) -> None:
        token_side = image_processor.patch_size * image_processor.pooling_kernel_size
        self._sides = [math.isqrt(budget) * token_side for budget in self._BUDGETS]
        self._index = max(sum(side <= size for side in self._sides) - 1, 0)
        super().__init__(self._sides[self._index])

    def settings(self) -> dict[str, Any]:
        return {"max_soft_tokens": self._BUDGETS[self._index]}

    def smaller_size(self) -> int | None:
        return self._sides[self._index - 1] if self._index else None


class PixelArea(Sizing):
    """Qwen keeps an image's size within two areas, which its config calls the shortest and longest edge.

    No setting bounds a side, so each image gets the area at which its longer side is the size.
    """

    shrinks_first = False

    def __init__(self, size: int, image_processor: Any, *, keep_area: bool) -> None:
        self._image_processor = image_processor
        self._token_side = int(image_processor.patch_size * image_processor.merge_size)
        super().__init__(max(size // self._token_side, 1) * self._token_side)
        self._least = int(image_processor.size["shortest_edge"])
        self._most = int(image_processor.size["longest_edge"]) if keep_area else self.size**2 + 1
        self._largest_seen = 0
        self._has_scaled_down = False

    def settings(self) -> dict[str, Any]:
        return self._areas(self.size**2)

    def settings_to_save(self) -> dict[str, Any]:
        """Saves the largest area that was trained on, which scales images of that shape as training did."""
        return self._areas(self._largest_seen) if self._has_scaled_down else self.settings()

    def settings_for(self, width: int, height: int) -> dict[str, Any]:
        return self._areas(self._area_at_size(width, height))

    def see(self, width: int, height: int) -> None:
        bound = self._area_at_size(width, height)
        own = math.prod(round(side / self._token_side) * self._token_side for side in (width, height))
        self._largest_seen = max(self._largest_seen, min(own, bound))
        self._has_scaled_down |= own > bound

    def token_key(self, width: int, height: int) -> Hashable:
        settings = self.settings_for(width, height)
        return int(self._image_processor.get_number_of_image_patches(height, width, settings))

    def _area_at_size(self, width: int, height: int) -> int:
        return self.size**2 * min(width, height) // max(width, height)

    def _areas(self, area: int) -> dict[str, Any]:
        # The pixel of slack keeps float rounding from adding or dropping a whole row of tokens.
        most = min(area + 1, self._most)
        return {"size": {"shortest_edge": max(min(self._least, most - 2), 1), "longest_edge": most}}


def default_size(image_processor: Any) -> int:
    if _has_pixel_areas(image_processor):
        return min(_DEFAULT_SIZE, math.isqrt(image_processor.size["longest_edge"]))
    return _DEFAULT_SIZE


def known_sizing(image_processor: Any, size: int, *, as_saved: bool) -> Sizing | None:
    """Returns the sizing for a processor whose settings we know, or None.

    `as_saved` says that a run at this size saved the processor, whose settings then hold.
    """
    if isinstance(getattr(image_processor, "max_image_size", None), dict):
        return Tiles(size, image_processor)
    if getattr(image_processor, "max_soft_tokens", None) and hasattr(image_processor, "pooling_kernel_size"):
        return TokenBudget(size, image_processor)
    if _has_pixel_areas(image_processor):
        return PixelArea(size, image_processor, keep_area=as_saved)
    return None


def _has_pixel_areas(image_processor: Any) -> bool:
    edges = dict(getattr(image_processor, "size", None) or {})
    has_both = edges.get("shortest_edge") and edges.get("longest_edge")
    return bool(has_both) and type(image_processor).__name__.startswith("Qwen")
