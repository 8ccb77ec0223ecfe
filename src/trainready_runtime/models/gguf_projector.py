"""How a family's vision tower and projector are written for llama.cpp, as its `mmproj` file.

Here `config` is the whole model's, and `images` is transformers' image processor, set to the run's size.
"""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, ClassVar

from trainready_runtime.models.gguf import Fused, Transform

if TYPE_CHECKING:
    from gguf import GGUFWriter

_TOWER_PREFIX = re.compile(r"(model\.)?((vision_model|vision_tower|visual|encoder)\.)*")
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


class Departure:
    """A known way in which some builds of llama.cpp compute an image otherwise than transformers.

    It makes transformers do the same, so that the export's check can tell it from a wrong conversion.
    """

    description: ClassVar[str]  # completes "this build of llama.cpp ..."

    def prompt(self, expanded: str) -> str:
        """Changes a prompt in which the processor has expanded one image."""
        return expanded

    def inputs(self, config: Any, inputs: dict[str, Any]) -> dict[str, Any]:
        """Changes the arguments of the model's forward pass."""
        return inputs

    def patch(self, model: Any, inputs: dict[str, Any]) -> AbstractContextManager[object]:
        """Changes the model, until the returned context ends."""
        return nullcontext()


class ProjectorMapping(ABC):
    kind: ClassVar[str]  # llama.cpp's projector type
    # GGUF's names, by the names within the tower. `{}` stands for a layer's number. A module's entry serves
    # its `weight` and its `bias`. Other weights are named in full.
    names: ClassVar[Mapping[str, str | Fused]]
    unused: tuple[str, ...] = ()  # the prefixes of the towers' weights that no image passes through
    test_settings: ClassVar[Mapping[str, Any]] = {}  # what the image processor needs to keep `test_size`

    @abstractmethod
    def write_settings(self, writer: GGUFWriter, config: Any, images: Any) -> None:
        """Writes the tower's sizes, and what llama.cpp reads about resizing."""

    @abstractmethod
    def test_size(self, config: Any, images: Any) -> tuple[int, int]:
        """Returns the width and height of an image that llama.cpp neither pads nor crops."""

    def token_limits(self, config: Any, images: Any) -> tuple[int, int] | None:
        """Returns `--image-min-tokens` and `--image-max-tokens`, if llama.cpp needs them to match."""
        return None

    def batch_tokens(self, config: Any, images: Any) -> int:
        """Returns how many tokens llama.cpp must take in one batch, since they attend in both directions."""
        return 1

    def departures(self, config: Any, images: Any) -> list[Departure]:
        """Lists how builds of llama.cpp are known to depart. One build shows at most one of them."""
        return []

    def transforms(self, config: Any, name: str) -> list[Transform]:
        """Lists the changes that a weight needs, by its name within the tower."""
        return []

    def layer_number(self, config: Any, name: str, number: int) -> int:
        """Returns llama.cpp's number for the layer that has this number in the weight's name."""
        return number

    def gguf_name(self, config: Any, name: str) -> str | Fused | None:
        """Returns what a weight is called in GGUF, by its name within the tower."""
        pattern = _NUMBER.sub("{}", name)
        module, _, kind = pattern.rpartition(".")
        entry = self.names.get(pattern)
        if entry is None and module in self.names and kind in ("weight", "bias"):
            entry = f"{self.names[module]}.{kind}"
        if isinstance(entry, str) and (number := _NUMBER.search(name)):
            return entry.format(self.layer_number(config, name, int(number[0])))
        return entry


def name_within_tower(full_name: str) -> str:
    return _TOWER_PREFIX.sub("", full_name, count=1)


def oblong(tokens: int, token_side: int) -> tuple[int, int]:
    """Returns the width and height of an image of this many tokens. A square would hide swapped axes."""
    rows = max((rows for rows in range(1, math.isqrt(tokens - 1) + 1) if tokens % rows == 0), default=1)
    return tokens // rows * token_side, rows * token_side


def write_encoder(writer: GGUFWriter, vision: Any, *, layers: int, heads: int, eps: float, size: int) -> None:
    """Writes the sizes of a vision transformer with GELU. `size` is the side of its native image."""
    writer.add_vision_image_size(size)
    writer.add_vision_patch_size(vision.patch_size)
    writer.add_vision_embedding_length(vision.hidden_size)
    writer.add_vision_feed_forward_length(vision.intermediate_size)
    writer.add_vision_block_count(layers)
    writer.add_vision_head_count(heads)
    writer.add_vision_attention_layernorm_eps(eps)
    writer.add_vision_use_gelu(True)
