"""The block: the unit that the engine runs, checkpoints and offloads."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, Literal, Protocol

from torch import Tensor

from trainready_runtime.models.blocks.cost import Cost, Sizing
from trainready_runtime.models.blocks.parts import Part
from trainready_runtime.models.blocks.trace import trace
from trainready_runtime.ops.attention import HeadShape
from trainready_runtime.ops.context import Context

Chunking = Literal["tokens", "examples", None]
Keepable = Literal["attention", "branch"]  # attention's output, and the input of a norm that ends the block


class Saved(Protocol):
    """Something that a block's forward pass keeps for its backward pass."""

    @property
    def tensors(self) -> list[Tensor]:
        """Lists the activations, which the engine may offload in between."""


class Block(ABC):
    """Any function from hidden states [tokens, dim] to hidden states, its residual connection included.

    A subclass sets `parts`, and defines `cost` and `compute`. Autograd supplies the backward pass, unless
    the subclass also overrides `forward` and `backward`.
    """

    parts: Sequence[Part]
    consumes: Sequence[str] = ()  # the side tensors that it reads from `context.side`
    produces: Sequence[str] = ()  # and those that it writes there; a name has one producer
    head_shapes: Sequence[HeadShape] = ()  # with which it calls `context.attend`
    window: int | None = None  # of that attention
    chunked_by: Chunking = None  # where it cuts the batch, to work on `context.chunk_tokens` at a time
    longest_chunk: int | None = None  # its own limit on that, if it cuts by tokens
    capturable = True  # False keeps the model out of CUDA graphs, as any wait for the GPU requires

    @abstractmethod
    def cost(self, sizing: Sizing) -> Cost: ...

    def keepable(self, sizing: Sizing) -> dict[Keepable, Cost]:
        """Lists what the block can keep although it is checkpointed.

        Each has its share of the block's `saved_bytes` and `recompute_flops`.
        """
        return {}

    @abstractmethod
    def compute(self, hidden: Tensor, context: Context) -> Tensor:
        """Returns the block's output as a new tensor, with differentiable operations only."""

    def forward(
        self, hidden: Tensor, context: Context, *, save: bool, keep: Collection[Keepable] = ()
    ) -> tuple[Tensor, Sequence[Saved]]:
        """Runs the block in the engine. Without `save`, `backward` recomputes all but `keep`."""
        source = hidden.detach().requires_grad_(save)
        graph = trace(
            lambda own: self.compute(source, own), source, context, self.consumes, self.produces, record=save
        )
        return graph.output.detach(), [graph] if save else []

    def backward(self, hidden: Tensor, context: Context, saved: Any, grad: Tensor) -> None:
        """Overwrites the output's gradient with the input's, and adds to the adapters' gradients.

        `grad` has padding columns after those of `hidden`, which the block may use as scratch space.
        """
        if not saved:
            _, saved = self.forward(hidden, context, save=True)
        (graph,) = saved
        grad_hidden = grad[:, : hidden.shape[1]]
        grad_hidden.copy_(graph.backward(grad_hidden.clone(), context))
