"""What the loop needs of a model, however it is computed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from trainready_runtime.backends.memory import MemoryPlan
from trainready_runtime.data.examples import Row
from trainready_runtime.ops.batches import Batch


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float
    end_tokens: tuple[int, ...]

    def cut(self, tokens: list[int]) -> list[int]:
        """Up to the first end token, which stays."""
        ends = [place for place, token in enumerate(tokens) if token in self.end_tokens]
        return tokens[: ends[0] + 1] if ends else tokens


class Backend(Protocol):
    def arrange(self, plan: MemoryPlan) -> None: ...

    def updated(self) -> None:
        """Hears that the parameters have changed."""

    def groups(self, rows: Sequence[Row]) -> list[list[Row]]:
        """The micro-batches."""

    def losses(
        self, batch: Batch, *, per_token: bool = False, adapters: bool = True, temperature: float = 1.0
    ) -> Tensor:
        """The cross-entropies of the batch's targets, or their sum."""

    def generate(self, prompts: Sequence[Sequence[int]], sampling: Sampling) -> list[list[int]]:
        """An answer to each prompt, from the weights that train."""
