"""Reads a model's weights lazily, so that only one at a time has to be in memory."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"


@dataclass(frozen=True)
class Weight:
    """A tensor that is read only when `load` is called."""

    shape: tuple[int, ...]
    dtype: torch.dtype  # as it is stored; `load` may give a finer one
    load: Callable[[], Tensor]
    shard: str = SINGLE

    @property
    def count(self) -> int:
        return math.prod(self.shape)


Weights = dict[str, Weight]


def held(tensor: Tensor) -> Weight:
    """Wraps a tensor that is already in memory."""
    return Weight(tuple(tensor.shape), tensor.dtype, lambda: tensor)


def shard_files(folder: Path) -> list[Path]:
    """Lists the files of a model's weights. It finds none unless they are safetensors."""
    if (folder / SINGLE).is_file():
        return [folder / SINGLE]
    if not (folder / INDEX).is_file():
        return []
    shards = set(json.loads((folder / INDEX).read_bytes())["weight_map"].values())
    return [folder / shard for shard in sorted(shards)]


def read_model(folder: Path) -> Weights:
    """Lists a model's weights, with 4-bit ones dequantised. It finds none unless they are safetensors."""
    weights = {name: weight for path in shard_files(folder) for name, weight in read_file(path).items()}
    for state in [name for name in weights if ".quant_state.bitsandbytes__" in name]:
        name = state.partition(".quant_state.")[0]
        parts = {key: weights.pop(key) for key in list(weights) if key.startswith(f"{name}.")}
        facts = json.loads(bytes(parts[state].load().tolist()))
        dtype = torch.float16 if facts["dtype"] == "float16" else torch.bfloat16
        load = partial(_unpacked, weights[name], parts)
        weights[name] = Weight(tuple(facts["shape"]), dtype, load, weights[name].shard)
    return weights


def _unpacked(packed: Weight, parts: Weights) -> Tensor:
    """Dequantises a weight of a 4-bit checkpoint."""
    from bitsandbytes.functional import QuantState, dequantize_4bit

    state = QuantState.from_dict({name: part.load() for name, part in parts.items()}, torch.device("cpu"))
    tensor: Tensor = dequantize_4bit(packed.load(), state)
    return tensor


def map_file(path: Path) -> dict[str, Tensor]:
    """Returns a file's tensors, mapped from it rather than read."""
    with safe_open(path, "pt") as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)


def read_file(path: Path) -> Weights:
    return {
        name: Weight(tuple(tensor.shape), tensor.dtype, partial(_load, path, name), path.name)
        for name, tensor in map_file(path).items()
    }


def _load(path: Path, name: str) -> Tensor:
    """Reads one tensor through a memory map of its own, whose pages are freed with the tensor."""
    with safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(name)
    return tensor


def stored_name(name: str, stored: Iterable[str]) -> str | None:
    """Finds the name under which a checkpoint stores the model's weight `name`.

    transformers renames as it loads: GPT-2's `h.0` becomes `transformer.h.0`, and Gemma 3's prefixes swap.
    So this takes the name with the longest common ending, among those that differ only in a prefix.
    """
    if name in stored:
        return name
    words, ending = name.split("."), ".".join(name.split(".")[-2:])

    def common_ending(other: str) -> int:
        others = other.split(".")
        pairs = zip(reversed(words), reversed(others), strict=False)
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        mine, theirs = set(words[:-shared]), set(others[:-shared])
        only_prefixes_differ = (mine <= theirs or theirs <= mine) and not any(map(str.isdigit, mine | theirs))
        return shared if only_prefixes_differ else 0

    best = max((other for other in stored if other.endswith(ending)), key=common_ending, default=None)
    return best if best and common_ending(best) > 1 else None
