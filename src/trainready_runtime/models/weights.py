"""A model's weights, each read only when it is wanted, so that memory holds one at a time."""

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
    shape: tuple[int, ...]
    dtype: torch.dtype  # as it is stored; `load` may give a finer one
    load: Callable[[], Tensor]
    shard: str = SINGLE

    @property
    def count(self) -> int:
        return math.prod(self.shape)


Weights = dict[str, Weight]


def held(tensor: Tensor) -> Weight:
    return Weight(tuple(tensor.shape), tensor.dtype, lambda: tensor)


def read_model(folder: Path) -> Weights:
    """Empty where the model is not stored as safetensors."""
    shards = [SINGLE] * (folder / SINGLE).is_file()
    if not shards and (folder / INDEX).is_file():
        shards = sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))
    weights = {name: weight for shard in shards for name, weight in read_file(folder / shard).items()}
    for state in [name for name in weights if ".quant_state.bitsandbytes__" in name]:
        name = state.partition(".quant_state.")[0]
        parts = {key: weights.pop(key) for key in list(weights) if key.startswith(f"{name}.")}
        facts = json.loads(bytes(parts[state].load().tolist()))
        dtype = torch.float16 if facts["dtype"] == "float16" else torch.bfloat16
        load = partial(_unpacked, weights[name], parts)
        weights[name] = Weight(tuple(facts["shape"]), dtype, load, weights[name].shard)
    return weights


def _unpacked(packed: Weight, parts: Weights) -> Tensor:
    """The values that a 4-bit checkpoint computes with."""
    from bitsandbytes.functional import QuantState, dequantize_4bit

    state = QuantState.from_dict({name: part.load() for name, part in parts.items()}, torch.device("cpu"))
    tensor: Tensor = dequantize_4bit(packed.load(), state)
    return tensor


def read_file(path: Path) -> Weights:
    with safe_open(path, "pt") as file:
        mapped = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
    return {
        name: Weight(tuple(tensor.shape), tensor.dtype, partial(_load, path, name), path.name)
        for name, tensor in mapped.items()
    }


def _load(path: Path, name: str) -> Tensor:
    """Through a mapping of its own, whose pages go when the tensor does."""
    with safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(name)
    return tensor


def stored_name(name: str, stored: Iterable[str]) -> str | None:
    """transformers renames as it loads: GPT-2's `h.0` is `transformer.h.0`, and Gemma 3's prefixes swap.

    So this is the name that ends alike for longest, and differs only in the words of a prefix.
    """
    if name in stored:
        return name
    words, ending = name.split("."), ".".join(name.split(".")[-2:])

    def likeness(other: str) -> int:
        others = other.split(".")
        pairs = zip(reversed(words), reversed(others), strict=False)
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        mine, theirs = set(words[:-shared]), set(others[:-shared])
        return shared * ((mine <= theirs or theirs <= mine) and not any(map(str.isdigit, mine | theirs)))

    best = max((other for other in stored if other.endswith(ending)), key=likeness, default=None)
    return best if best and likeness(best) > 1 else None
