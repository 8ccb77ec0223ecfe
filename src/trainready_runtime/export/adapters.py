"""Adding a LoRA adapter to the weights that it belongs to, one at a time."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig
from peft.utils.other import get_pattern_key
from torch import Tensor

from trainready_runtime.models.lora import WEIGHTS
from trainready_runtime.models.weights import Weight, Weights, read_file, stored_name

_FACTOR = re.compile(r"(.+)\.lora_(A\.weight|embedding_A)")
_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"


class Unusual(Exception):
    """Only PEFT can merge this, with the whole model in memory. The message says why."""


@dataclass(frozen=True)
class Pair:
    """Adds `scale * b @ a` to a layer's matrix of [outputs, inputs]."""

    a: Weight
    b: Weight
    scale: float
    embedding: bool

    def added_to(self, weight: Weight, *, transposed: bool) -> Tensor:
        a, b = self.a.load().float(), self.b.load().float()
        left, right = (a.T, b.T) if transposed else (b, a)
        return weight.load().to(a.dtype, copy=True).addmm_(left, right, alpha=self.scale)


@dataclass(frozen=True)
class TokenRows:
    """Replaces some rows of an embedding or a head."""

    tokens: list[int]
    values: Weight

    def put_into(self, weight: Weight) -> Tensor:
        table = weight.load().to(torch.float32, copy=True)
        table[self.tokens] = self.values.load().float()
        return table


@dataclass(frozen=True)
class Adapter:
    pairs: dict[str, Pair]  # by the name of the layer's weight
    whole: Weights  # what it replaces: `modules_to_save`, biases and resized embeddings
    rows: dict[str, TokenRows]  # by the name of the table's weight

    def touches(self, names: tuple[str, ...] | None) -> bool:
        """Token rows do not count, since they change a tied head and embedding alike."""
        return any(name in self.pairs or name in self.whole for name in names or ())


def read_adapter(folder: Path) -> Adapter:
    config: Any = PeftConfig.from_pretrained(str(folder))
    if config.peft_type != "LORA" or config.target_parameters or config.layer_replication:
        raise Unusual("it is no plain LoRA adapter")
    if config.init_lora_weights not in (True, False, "gaussian", "eva", "orthogonal"):
        raise Unusual(f"`{config.init_lora_weights}` changes the model's own weights")
    if not (folder / WEIGHTS).is_file():
        raise Unusual("the adapter is not stored as safetensors")
    stored = {
        name.removeprefix("base_model.model.").replace(".base_layer.", "."): weight
        for name, weight in read_file(folder / WEIGHTS).items()
        if not re.search(r"\.(modules_to_save|original_module)\.", name)  # a copy, and what it replaces
    }
    pairs = {}
    for match in filter(None, map(_FACTOR.fullmatch, list(stored))):
        layer, kind = match.groups()
        a, b = stored.pop(match[0]), stored.pop(f"{layer}.lora_{kind.replace('A', 'B')}")
        alpha = config.alpha_pattern.get(get_pattern_key(config.alpha_pattern, layer), config.lora_alpha)
        scale = alpha / (math.sqrt(a.shape[0]) if config.use_rslora else a.shape[0])
        pairs[f"{layer}.weight"] = Pair(a, b, scale, embedding=kind == "embedding_A")
    rows = {}
    for key in [name for name in stored if name.endswith(_TOKEN_ROWS)]:
        table, tokens = key.removesuffix(_TOKEN_ROWS), config.trainable_token_indices
        if isinstance(tokens, dict):
            tokens = next((each for name, each in tokens.items() if table.endswith(name)), None)
        if tokens:
            rows[f"{table}.weight"] = TokenRows(tokens, stored.pop(key))
    if strange := [name for name in stored if "lora_" in name or "trainable_tokens" in name]:
        raise Unusual(f"the adapter holds `{strange[0]}`")
    return Adapter(pairs, stored, rows)


def merge(weights: Weights, adapter: Adapter, transposed: set[str], tie: tuple[str, str] | None) -> Weights:
    """`transposed` names the matrices of [inputs, outputs]; `tie`, a head and the embedding that it shares.

    An adapter on either of those two leaves the other as it was, so the head becomes a weight of its own.
    """
    weights = dict(weights)

    def place(name: str) -> str:
        if found := stored_name(name, weights):
            return found
        raise Unusual(f"the model's files have no `{name}`")

    for name, rows in adapter.rows.items():
        if tie and name == tie[0]:
            raise Unusual("the adapter trains rows of a tied head")
        weight = weights[place(name)]
        weights[place(name)] = replace(weight, load=partial(rows.put_into, weight))
        if tie and name == tie[1] and (head := stored_name(tie[0], weights)):  # stored twice, though tied
            weights[head] = replace(weights[place(name)], shard=weights[head].shard)
    if tie and adapter.touches(tie):
        head, embedding = tie
        weights[stored_name(head, weights) or head] = weights[place(embedding)]
    for name, weight in adapter.whole.items():
        weights[place(name)] = replace(weights[place(name)], shape=weight.shape, load=weight.load)
    for name, pair in adapter.pairs.items():
        weight, turned = weights[place(name)], pair.embedding or name in transposed
        if weight.shape[:: -1 if turned else 1] != (pair.b.shape[0], pair.a.shape[1]):
            raise Unusual(f"the adapter of `{name}` has another shape than the model's weight")
        weights[place(name)] = replace(weight, load=partial(pair.added_to, weight, transposed=turned))
    return weights
