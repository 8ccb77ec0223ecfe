"""Reads a model's weights lazily, so that only one at a time has to be in memory."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from trainready_runtime.models import four_bit

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
MXFP4_BLOCK = 32  # weights that share a scale


@dataclass(frozen=True)
class Weight:
    """A tensor that is read only when `load` is called."""

    shape: tuple[int, ...]
    dtype: torch.dtype  # as it is stored; `load` may give a finer one
    load: Callable[[], Tensor]
    shard: str = SINGLE
    is_computed: bool = False  # whether `load` computes the values, rather than mapping them from a file

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def computed_by(self, load: Callable[[], Tensor], shape: tuple[int, ...] | None = None) -> Weight:
        """Returns a weight of the same dtype and shard, with the values that `load` returns."""
        return replace(self, load=load, shape=self.shape if shape is None else shape, is_computed=True)


Weights = dict[str, Weight]


def in_memory(tensor: Tensor) -> Weight:
    """Wraps a tensor that is already in memory."""
    return Weight(tuple(tensor.shape), tensor.dtype, lambda: tensor)


def read_model(folder: Path) -> Weights:
    """Lists a model's weights by their stored names. It finds none unless they are safetensors.

    Weights in bitsandbytes' 4 bits, MXFP4 or FP8 are listed as their dequantised values.
    """
    weights = {name: weight for path in shard_files(folder) for name, weight in read_file(path).items()}
    _dequantize_four_bit(weights)
    _dequantize_mxfp4(weights)
    _dequantize_fp8(weights)
    return weights


def shard_files(folder: Path) -> list[Path]:
    """Lists a model's safetensors files."""
    if (folder / SINGLE).is_file():
        return [folder / SINGLE]
    if not (folder / INDEX).is_file():
        return []
    names = json.loads((folder / INDEX).read_bytes())["weight_map"].values()
    return [folder / name for name in sorted(set(names))]


def read_file(path: Path) -> Weights:
    return {
        name: Weight(tuple(tensor.shape), tensor.dtype, partial(_load, path, name), path.name)
        for name, tensor in map_file(path).items()
    }


def map_file(path: Path) -> dict[str, Tensor]:
    """Returns a file's tensors as views of one memory map. A page that is read stays in RAM with them."""
    with safe_open(path, "pt") as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)


def _load(path: Path, name: str) -> Tensor:
    """Reads one tensor through a memory map of its own, whose pages are freed with the tensor."""
    with safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(name)
    return tensor


def _dequantize_four_bit(weights: Weights) -> None:
    """Replaces each of bitsandbytes' packed weights, and the tensors that describe it, by its values."""

    def load(packed: Weight, parts: Weights) -> Tensor:
        from bitsandbytes.functional import QuantState

        state = QuantState.from_dict({name: part.load() for name, part in parts.items()}, torch.device("cpu"))
        return four_bit.dequantize(packed.load(), state)

    for state in [name for name in weights if ".quant_state.bitsandbytes__" in name]:
        name = state.partition(".quant_state.")[0]
        parts = {key: weights.pop(key) for key in list(weights) if key.startswith(f"{name}.")}
        facts = json.loads(bytes(parts[state].load().tolist()))
        dtype = torch.float16 if facts["dtype"] == "float16" else torch.bfloat16
        values = weights[name].computed_by(partial(load, weights[name], parts), tuple(facts["shape"]))
        weights[name] = replace(values, dtype=dtype)


def _dequantize_mxfp4(weights: Weights) -> None:
    """Replaces each pair of `NAME_blocks` and `NAME_scales` by `NAME` in bf16, which holds it exactly."""

    def load(blocks: Weight, scales: Weight) -> Tensor:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        tensor: Tensor = convert_moe_packed_tensors(blocks.load(), scales.load(), rows_per_chunk=2**18)
        return tensor

    for name in [key.removesuffix("_blocks") for key in weights if key.endswith("_blocks")]:
        if f"{name}_scales" not in weights:
            continue
        blocks, scales = weights.pop(f"{name}_blocks"), weights.pop(f"{name}_scales")
        experts, outputs, blocks_per_row = scales.shape
        shape = (experts, blocks_per_row * MXFP4_BLOCK, outputs)
        values = blocks.computed_by(partial(load, blocks, scales), shape)
        weights[name] = replace(values, dtype=torch.bfloat16)


def _dequantize_fp8(weights: Weights) -> None:
    """Replaces each FP8 weight by its values. It has one scale, or one for each block of a grid."""

    def load(packed: Weight, scale: Weight) -> Tensor:
        rows, columns = scale.shape[-2:] if len(scale.shape) > 1 else (1, 1)
        blocks = (
            packed.load().float().reshape(*packed.shape[:-2], rows, packed.shape[-2] // rows, columns, -1)
        )
        blocks *= scale.load().float().reshape(*scale.shape[:-2], rows, 1, columns, 1)
        return blocks.reshape(packed.shape).bfloat16()

    for name, packed in list(weights.items()):
        scale = weights.get(f"{name}_scale_inv")
        if scale and packed.dtype == torch.float8_e4m3fn and scale.dtype.is_floating_point:
            weights[name] = replace(packed.computed_by(partial(load, packed, scale)), dtype=torch.bfloat16)
            del weights[f"{name}_scale_inv"]
            weights.pop(f"{name.removesuffix('weight')}activation_scale", None)
