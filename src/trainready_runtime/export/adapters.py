"""Merges a LoRA adapter into the base weights, one tensor at a time."""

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

_LORA_A_KEY = re.compile(r"(.+)\.lora_(A\.weight|embedding_A)")
_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"


class NotStreamable(Exception):
    """The adapter cannot be merged tensor by tensor, so PEFT has to do it in RAM. The message says why."""


@dataclass(frozen=True)
class Pair:
    """One layer's LoRA matrices. Merging adds `scale * b @ a` to its weight of shape [outputs, inputs]."""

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
    """Trained rows of an embedding or an LM head, which replace the original ones."""

    tokens: list[int]
    values: Weight

    def put_into(self, weight: Weight) -> Tensor:
        table = weight.load().to(torch.float32, copy=True)
        table[self.tokens] = self.values.load().float()
        return table


@dataclass(frozen=True)
class Adapter:
    pairs: dict[str, Pair]  # by the name of the layer's weight
    whole: Weights  # tensors that it replaces: `modules_to_save`, biases and resized embeddings
    rows: dict[str, TokenRows]  # by the name of the table's weight

    def touches(self, names: tuple[str, ...] | None) -> bool:
        """Returns whether it changes any of these weights.

        Token rows do not count, since they change a tied head and embedding alike.
        """
        return any(name in self.pairs or name in self.whole for name in names or ())


def read_adapter(folder: Path) -> Adapter:
    config: Any = PeftConfig.from_pretrained(str(folder))
    if config.peft_type != "LORA" or config.target_parameters or config.layer_replication:
        raise NotStreamable("it is not a plain LoRA adapter")
    if config.init_lora_weights not in (True, False, "gaussian", "eva", "orthogonal"):
        raise NotStreamable(f"`{config.init_lora_weights}` changes the model's own weights")
    if not (folder / WEIGHTS).is_file():
        raise NotStreamable("the adapter is not stored as safetensors")
    stored = {
        name.removeprefix("base_model.model.").replace(".base_layer.", "."): weight
        for name, weight in read_file(folder / WEIGHTS).items()
        if not re.search(r"\.(modules_to_save|original_module)\.", name)  # duplicates of other keys
    }
    pairs = _take_pairs(stored, config)
    rows = _take_token_rows(stored, config)
    if unknown := [name for name in stored if "lora_" in name or "trainable_tokens" in name]:
        raise NotStreamable(f"the adapter holds `{unknown[0]}`")
    return Adapter(pairs, stored, rows)


def _take_pairs(stored: Weights, config: Any) -> dict[str, Pair]:
    """Removes the LoRA matrices from `stored`, and returns them by the name of their layer's weight."""
    pairs = {}
    for match in filter(None, map(_LORA_A_KEY.fullmatch, list(stored))):
        layer, kind = match.groups()
        a, b = stored.pop(match[0]), stored.pop(f"{layer}.lora_{kind.replace('A', 'B')}")
        alpha = config.alpha_pattern.get(get_pattern_key(config.alpha_pattern, layer), config.lora_alpha)
        rank = a.shape[0]
        scale = alpha / (math.sqrt(rank) if config.use_rslora else rank)
        pairs[f"{layer}.weight"] = Pair(a, b, scale, embedding=kind == "embedding_A")
    return pairs


def _take_token_rows(stored: Weights, config: Any) -> dict[str, TokenRows]:
    """Removes the trained token rows from `stored`, and returns them by the name of their table's weight."""
    rows = {}
    for key in [name for name in stored if name.endswith(_TOKEN_ROWS)]:
        table, tokens = key.removesuffix(_TOKEN_ROWS), config.trainable_token_indices
        if isinstance(tokens, dict):
            tokens = next((each for name, each in tokens.items() if table.endswith(name)), None)
        if tokens:
            rows[f"{table}.weight"] = TokenRows(tokens, stored.pop(key))
    return rows


def merge(weights: Weights, adapter: Adapter, transposed: set[str], tie: tuple[str, str] | None) -> Weights:
    """Returns the merged weights, each computed only when it is loaded.

    `transposed` names the weights that are stored as [inputs, outputs]. `tie` names a head and the embedding
    that it is tied to. LoRA on one of those leaves the other unchanged, so merging unties them.
    """
    weights = dict(weights)

    def stored_key(name: str) -> str:
        if found := stored_name(name, weights):
            return found
        raise NotStreamable(f"the model's files have no `{name}`")

    for name, rows in adapter.rows.items():
        if tie and name == tie[0]:
            raise NotStreamable("the adapter trains rows of a tied head")
        weight = weights[stored_key(name)]
        weights[stored_key(name)] = replace(weight, load=partial(rows.put_into, weight))
        if tie and name == tie[1] and (head := stored_name(tie[0], weights)):  # stored twice, though tied
            weights[head] = replace(weights[stored_key(name)], shard=weights[head].shard)
    if tie and adapter.touches(tie):
        head, embedding = tie
        weights[stored_name(head, weights) or head] = weights[stored_key(embedding)]
    for name, weight in adapter.whole.items():
        weights[stored_key(name)] = replace(weights[stored_key(name)], shape=weight.shape, load=weight.load)
    for name, pair in adapter.pairs.items():
        weight, is_transposed = weights[stored_key(name)], pair.embedding or name in transposed
        shape = weight.shape[::-1] if is_transposed else weight.shape
        if shape != (pair.b.shape[0], pair.a.shape[1]):
            raise NotStreamable(f"the adapter of `{name}` has another shape than the model's weight")
        weights[stored_key(name)] = replace(
            weight, load=partial(pair.added_to, weight, transposed=is_transposed)
        )
    return weights
