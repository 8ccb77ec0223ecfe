"""The interface between the training loop and a model, whichever way the model is computed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from trainready_kernels import Operations
from trainready_runtime.backends.memory import MemoryPlan
from trainready_runtime.data.examples import Row
from trainready_runtime.models.spec import ModelSpec
from trainready_runtime.ops.batches import Batch, Images


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float  # 0 is greedy
    end_tokens: tuple[int, ...]

    def cut(self, tokens: list[int]) -> list[int]:
        """Returns the tokens up to and including the first end token."""
        ends = [index for index, token in enumerate(tokens) if token in self.end_tokens]
        return tokens[: ends[0] + 1] if ends else tokens


class Backend(Protocol):
    def arrange(self, plan: MemoryPlan) -> None:
        """Applies a memory plan. It is called again with a leaner one if memory runs out."""

    def updated(self) -> None:
        """Tells the backend that the parameters have changed."""

    def groups(self, rows: Sequence[Row]) -> list[list[Row]]:
        """Divides rows into micro-batches, and starts to load their images in that order."""

    def expect_next(self, rows: Sequence[Row]) -> None:
        """Says which rows follow those that `groups` was last given, so that their images load in time."""

    def losses(
        self, batch: Batch, *, per_token: bool = False, adapters: bool = True, temperature: float = 1.0
    ) -> Tensor:
        """Returns the cross-entropy of each of the batch's targets, or by default their sum."""

    def generate(
        self, prompts: Sequence[Sequence[int]], sampling: Sampling, images: Sequence[Images] = ()
    ) -> list[list[int]]:
        """Samples one completion for each prompt, from the weights that are being trained.

        `images` has each prompt's images, if any prompt has some.
        """


class Head(NamedTuple):
    """The logits are `softcap * tanh(scale * hidden @ weight.T / softcap)`."""

    weight: Tensor
    scale: float
    softcap: float | None

    @classmethod
    def of(cls, spec: ModelSpec) -> Head:
        return cls(spec.head.weight, spec.logit_scale, spec.logit_softcap)

    def fold_scale(self, hidden: Tensor, temperature: float) -> tuple[Tensor, float | None]:
        """Returns the input and the cap that give the logits over `temperature` with no further scaling."""
        if self.scale != temperature:
            hidden = hidden / (temperature / self.scale)
        return hidden, self.softcap / temperature if self.softcap else None


def head_losses(
    head: Head,
    operations: Operations,
    hidden: Tensor,
    targets: Tensor,
    *,
    per_token: bool,
    temperature: float,
    chunk_rows: int | None = None,
) -> Tensor:
    """Applies the head and the loss to normalised hidden states, a chunk of logits at a time."""
    hidden, softcap = head.fold_scale(hidden, temperature)
    return operations.linear_cross_entropy(
        hidden, head.weight, targets, softcap=softcap, per_row=per_token, chunk_rows=chunk_rows
    )
