"""Leaves a checkpoint's experts in its files, for the engine to read a few at a time.

transformers would stack separately stored experts, or unpack MXFP4, for all layers at once. That needs RAM
for nearly the whole model in 16 bits.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from trainready_runtime.models.checkpoint import Checkpoint
from trainready_runtime.models.weights import MXFP4_BLOCK, in_memory, map_file, shard_files

_SEPARATE = re.compile(r"(.*\.experts)\.(\d+)\.(gate_proj|up_proj|down_proj)\.weight")
_STACKED_FROM = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}
_PACKED = re.compile(r"(.*\.experts\.\w+)_blocks")


@dataclass(frozen=True)
class SeparateExperts:
    """Each expert's weight [outputs, inputs], as the tensors that it is stored in: gate and up, or down."""

    experts: list[list[Tensor]]

    @property
    def shape(self) -> tuple[int, int, int]:
        """Returns the shape of transformers' parameter."""
        first = self.experts[0]
        return len(self.experts), sum(map(len, first)), first[0].shape[1]

    def read(self, some: slice) -> Tensor:
        experts = self.experts[some]
        return torch.cat([rows for expert in experts for rows in expert]).view(len(experts), *self.shape[1:])


@dataclass(frozen=True)
class Mxfp4Experts:
    blocks: Tensor  # [experts, outputs, inputs / 32, 16]: two E2M1 numbers a byte, the low one first
    scales: Tensor  # [experts, outputs, inputs / 32]: powers of two, as exponents plus 127

    @property
    def shape(self) -> tuple[int, int, int]:
        """Returns the shape of transformers' parameter, which is transposed."""
        experts, outputs, blocks = self.scales.shape
        return experts, blocks * MXFP4_BLOCK, outputs


StoredExperts = SeparateExperts | Mxfp4Experts


def placeholder(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Returns a tensor that takes no memory. It is all NaN, so computing with it cannot go unnoticed."""
    return torch.full((), torch.nan, dtype=dtype, device="cpu").expand(shape)


@dataclass(frozen=True)
class SplitCheckpoint:
    """A checkpoint's tensors, with a placeholder for each stack of experts that is in `experts`."""

    tensors: dict[str, Tensor]
    experts: dict[str, StoredExperts]
    dtype: torch.dtype  # of the placeholders: loading in another would give them memory

    def attach(self, model: Module) -> None:
        """Notes on each module that was loaded with a placeholder where its weights are."""
        experts = {key: in_memory(self.tensors[key]) for key in self.experts}
        for name, key in Checkpoint(experts, model).stored_names.items():
            module, _, own = name.rpartition(".")
            setattr(model.get_submodule(module), f"stored_{own}", self.experts[key])


def split_checkpoint(folder: Path, dtype: Any) -> SplitCheckpoint | None:
    """Returns None if transformers can map all weights as they are stored. `dtype` is the configuration's."""
    tensors = {name: tensor for path in shard_files(folder) for name, tensor in map_file(path).items()}
    experts = _take_separate(tensors) | _take_mxfp4(tensors)
    if not experts:
        return None
    dtype = dtype or next(tensor.dtype for tensor in tensors.values() if tensor.is_floating_point())
    tensors |= {name: placeholder(stored.shape, dtype) for name, stored in experts.items()}
    return SplitCheckpoint(tensors, experts, dtype)


def _take_separate(tensors: dict[str, Tensor]) -> dict[str, StoredExperts]:
    counts: dict[str, int] = {}
    for match in filter(None, map(_SEPARATE.fullmatch, tensors)):
        counts[match[1]] = max(counts.get(match[1], 0), int(match[2]) + 1)
    taken: dict[str, StoredExperts] = {}
    for prefix, count in counts.items():
        for stacked, kinds in _STACKED_FROM.items():
            names = [[f"{prefix}.{expert}.{kind}.weight" for kind in kinds] for expert in range(count)]
            taken[f"{prefix}.{stacked}"] = SeparateExperts([_take(tensors, each) for each in names])
    return taken


def _take_mxfp4(tensors: dict[str, Tensor]) -> dict[str, StoredExperts]:
    names = [match[1] for match in filter(None, map(_PACKED.fullmatch, tensors))]
    return {name: Mxfp4Experts(*_take(tensors, [f"{name}_blocks", f"{name}_scales"])) for name in names}


def _take(tensors: dict[str, Tensor], names: list[str]) -> list[Tensor]:
    for name in names:
        if name not in tensors:
            raise ValueError(f"its files lack the weight `{name}`")
    return [tensors.pop(name) for name in names]


def detach(module: Module, name: str) -> StoredExperts | None:
    """Returns what `SplitCheckpoint.attach` noted for a parameter, if anything, and forgets it."""
    stored: StoredExperts | None = vars(module).pop(f"stored_{name}", None)
    return stored
