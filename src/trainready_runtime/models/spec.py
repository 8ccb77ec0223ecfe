"""The description of a model from which the fast path, the memory plan, export and the tests all derive."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter

from trainready_runtime.models.blocks.attention import DEFAULT_ROPE
from trainready_runtime.models.blocks.base import Block
from trainready_runtime.models.blocks.cost import Cost, Sizing
from trainready_runtime.models.blocks.parts import Norm, Part
from trainready_runtime.models.gguf import GgufMapping
from trainready_runtime.models.gguf_projector import ProjectorMapping
from trainready_runtime.models.vision import PlacedImages, Vision
from trainready_runtime.ops.attention import HeadShape
from trainready_runtime.ops.context import Context, RopeTables


@dataclass(frozen=True)
class Layer:
    """The blocks of one of transformers' decoder layers. Weights are offloaded and sharded by layer."""

    module: Module
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Rope:
    """Computes RoPE's tables with the model's own rotary module."""

    module: Module
    kinds: Sequence[str] = ()  # the layer types, where each has tables of its own

    def tables(self, positions: Tensor, like: Tensor) -> dict[str, RopeTables]:
        """Returns the tables by kind, with the dtype and on the device of `like`."""
        if not self.kinds:
            return {DEFAULT_ROPE: self.module(like, positions[None])}
        return {kind: self.module(like, positions[None], kind) for kind in self.kinds}

    def for_generation(self, length: int) -> Rope:
        """Returns the RoPE for sequences that grow to at most `length` tokens."""
        return self


class SideInputs(ABC):
    """Computes side tensors ahead of the first block, such as per-layer embeddings. Autograd traces it."""

    parts: Sequence[Part]

    @abstractmethod
    def cost(self, sizing: Sizing) -> Cost:
        """Returns its `weight_bytes` in VRAM, its `host_bytes` and its `resident_bytes`."""

    @abstractmethod
    def compute(self, tokens: Tensor, embeds: Tensor, context: Context) -> dict[str, Tensor]:
        """Returns the side tensors by name. `tokens` may be on the host."""


@dataclass(frozen=True)
class ModelSpec:
    """A causal language model as: embedding, blocks, norm, head."""

    embedding: Any
    layers: Sequence[Layer]
    norm: Norm
    head: Any
    rope: Rope | None
    side_inputs: SideInputs | None = None
    embedding_scale: float = 1.0  # multiplies the output of `embedding`
    logit_scale: float = 1.0  # multiplies the logits
    logit_softcap: float | None = None  # then bounds them with a tanh
    vision: Vision | None = None  # without it, a run with images takes the generic path

    @cached_property
    def blocks(self) -> list[Block]:
        return [block for layer in self.layers for block in layer.blocks]

    @property
    def outer_parts(self) -> list[Part]:
        """Lists the parts that belong to no block."""
        return [self.norm, *(self.side_inputs.parts if self.side_inputs else ())]

    @property
    def parts(self) -> list[Part]:
        return [*(part for block in self.blocks for part in block.parts), *self.outer_parts]

    @property
    def head_shapes(self) -> set[HeadShape]:
        return {shape for block in self.blocks for shape in block.head_shapes}

    @property
    def always_windowed(self) -> set[HeadShape]:
        """The shapes of heads that only blocks with a sliding window have."""
        unwindowed = (block for block in self.blocks if not block.window)
        return self.head_shapes - {shape for block in unwindowed for shape in block.head_shapes}

    @property
    def window(self) -> int | None:
        """The largest sliding window of any block."""
        return max((block.window for block in self.blocks if block.window), default=None)

    def parameters(self) -> set[Parameter]:
        """Returns every parameter that the spec accounts for."""
        in_parts = (parameter for part in self.parts for parameter in part.parameters())
        return {self.embedding.weight, self.head.weight, *in_parts}

    def lora_targets(self, model: Module) -> list[str]:
        """Returns the full names of the layers and expert weights that can have adapters on the fast path."""
        targets = {id(target) for part in self.parts for target in part.lora_targets()}
        named = [*model.named_modules(), *model.named_parameters()]
        return [name for name, each in named if id(each) in targets]

    def rope_tables(self, positions: Tensor, like: Tensor) -> dict[str, RopeTables]:
        return self.rope.tables(positions, like) if self.rope else {}

    def scaled(self, embeds: Tensor) -> Tensor:
        return embeds if self.embedding_scale == 1 else embeds * self.embedding_scale

    def first_hidden(
        self, tokens: Tensor, embeds: Tensor, context: Context, images: PlacedImages | None = None
    ) -> Tensor:
        """Returns the input of the first block, and puts the side inputs into `context`."""
        hidden = self.scaled(images.merge(embeds, context) if images else embeds)
        if self.side_inputs:
            context.side.update(self.side_inputs.compute(tokens, hidden, context))
        return hidden


@dataclass(frozen=True)
class Family:
    """What a file in `families/` defines, under the name `FAMILY`."""

    title: str  # the models of this type, as the table of supported models lists them
    describe: Callable[[Any], ModelSpec]  # takes transformers' model; may raise `Unsupported`
    tiny: Mapping[str, Mapping[str, Any]]  # configurations that the tests run, each under a unique name
    gguf: GgufMapping | None = None  # without one, export uses llama.cpp's converter
    projector: ProjectorMapping | None = None  # the same, for the vision tower
    # With `ModelSpec.vision`: returns a random image for the tiny models, as their processor would give it.
    tiny_image: Callable[[], dict[str, Tensor]] | None = None


# The sizes that tiny configurations start from.
TINY: dict[str, Any] = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
