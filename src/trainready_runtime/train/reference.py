"""The reference model of a later stage: the adapter as it was when that stage began."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import torch as safetensors
from torch import Tensor

from trainready_runtime.backends.base import Backend, Sampling
from trainready_runtime.backends.memory import MemoryPlan
from trainready_runtime.core.settings import SFT_METHODS, Settings
from trainready_runtime.data.examples import Row
from trainready_runtime.models import lora
from trainready_runtime.ops.batches import Batch, Images
from trainready_runtime.train import checkpoints
from trainready_runtime.train.distributed import full_tensor, shard_like

REFERENCE_FILE = "reference.safetensors"  # in each checkpoint, so resuming needs no earlier run
BYTES_PER_PARAMETER = 8  # two fp32 copies: the reference, and the trained values while it is in their place
_WITHOUT_REFERENCE = (*SFT_METHODS, "orpo")


def needs_reference_adapter(settings: Settings) -> bool:
    """Returns whether the run keeps its first adapter. GRPO always does, as `--resume` may add `--beta`."""
    return bool(settings.from_adapter) and settings.method not in _WITHOUT_REFERENCE


class ReferenceAdapter:
    """Wraps a backend, so that `losses(adapters=False)` computes with the stage's first adapter.

    The values are swapped into the trained parameters for that pass, which works alike on every backend.
    """

    def __init__(self, backend: Backend, model: Any) -> None:
        self.backend = backend
        self.parameters = lora.trained_parameters(model)
        self.values = {name: parameter.detach().clone() for name, parameter in self.parameters.items()}
        self._stash = [torch.empty_like(_local(value)) for value in self.values.values()]
        self._dropouts = [module for name, module in model.named_modules() if name.endswith("lora_dropout")]

    def arrange(self, plan: MemoryPlan) -> None:
        self.backend.arrange(plan)

    def updated(self) -> None:
        self.backend.updated()

    def groups(self, rows: Sequence[Row]) -> list[list[Row]]:
        return self.backend.groups(rows)

    def expect_next(self, rows: Sequence[Row]) -> None:
        self.backend.expect_next(rows)

    def generate(
        self, prompts: Sequence[Sequence[int]], sampling: Sampling, images: Sequence[Images] = ()
    ) -> list[list[int]]:
        return self.backend.generate(prompts, sampling, images)

    def losses(
        self, batch: Batch, *, per_token: bool = False, adapters: bool = True, temperature: float = 1.0
    ) -> Tensor:
        if adapters:
            return self.backend.losses(batch, per_token=per_token, temperature=temperature)
        with torch.no_grad(), self._swapped_in():
            return self.backend.losses(batch, per_token=per_token, temperature=temperature)

    def gather(self) -> dict[str, Tensor]:
        """Returns the values to save. With FSDP, all ranks must call it."""
        return {name: full_tensor(value).cpu() for name, value in self.values.items()}

    def restore(self, checkpoint: Path) -> None:
        try:
            stored = safetensors.load_file(checkpoint / REFERENCE_FILE)
            for name, value in self.values.items():
                value.copy_(shard_like(value, stored[name].to(value.device)))
        except Exception as error:
            raise checkpoints.damaged(checkpoint, error) from error

    @contextmanager
    def _swapped_in(self) -> Iterator[None]:
        trained = [_local(parameter) for parameter in self.parameters.values()]
        torch._foreach_copy_(self._stash, trained)
        try:
            self._set(trained, [_local(value) for value in self.values.values()], dropout=False)
            yield
        finally:
            self._set(trained, self._stash, dropout=True)

    def _set(self, parameters: list[Tensor], values: list[Tensor], *, dropout: bool) -> None:
        torch._foreach_copy_(parameters, values)
        self.backend.updated()
        for module in self._dropouts:
            module.train(dropout)


def _local(tensor: Any) -> Tensor:
    """Returns this rank's part of a tensor, in a form whose changes autograd does not track."""
    data = tensor.data
    local: Tensor = data.to_local() if hasattr(data, "to_local") else data
    return local
