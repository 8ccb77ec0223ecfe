"""Merges a LoRA adapter into the base weights, one tensor at a time."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import Tensor

from trainready_runtime.models.lora import WEIGHTS
from trainready_runtime.models.weights import Weight, Weights, read_file

_LORA_MATRIX = re.compile(r".+\.lora_([AB]\.weight|embedding_[AB])")
_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
_DEFAULT = "default"  # PEFT's name for a model's only adapter


class NotStreamable(Exception):
    """The adapter cannot be merged tensor by tensor, so PEFT has to do it in RAM. The message says why."""


@dataclass(frozen=True)
class Pair:
    """One weight's LoRA matrices. Merging adds `scale * b @ a`, of shape [outputs, inputs].

    For stacked experts, the weight and both matrices have the experts as their first dimension.
    """

    a: Tensor
    b: Tensor
    scale: float
    transposed: bool  # whether the weight is [inputs, outputs] instead

    @property
    def rank(self) -> int:
        return self.b.shape[-1]

    @property
    def weight_shape(self) -> tuple[int, ...]:
        *experts, outputs, _ = self.b.shape
        inputs = self.a.shape[-1]
        return (*experts, inputs, outputs) if self.transposed else (*experts, outputs, inputs)

    def added_to(self, weight: Weight) -> Tensor:
        left, right = (self.a.mT, self.b.mT) if self.transposed else (self.b, self.a)
        merged = weight.load().to(torch.float32, copy=True)
        add_matmul = merged.baddbmm_ if merged.ndim == 3 else merged.addmm_
        return add_matmul(left, right, alpha=self.scale)


@dataclass(frozen=True)
class TokenRows:
    """Trained rows of an embedding or an LM head, which replace the original ones."""

    tokens: list[int]
    values: Weight

    def shape_of(self, weight: Weight) -> tuple[int, int]:
        """Returns the table's shape with these rows, some of which may be new."""
        rows, dim = weight.shape
        return max(rows, max(self.tokens) + 1), dim

    def put_into(self, weight: Weight) -> Tensor:
        table = weight.load().to(torch.float32, copy=True)
        if added := self.shape_of(weight)[0] - len(table):
            table = torch.cat([table, table.mean(0).expand(added, -1)])
        table[self.tokens] = self.values.load().float()
        return table


@dataclass(frozen=True)
class Adapter:
    """What an adapter changes, by the names of the model's weights."""

    pairs: dict[str, Pair]
    whole: Weights  # tensors that it replaces: `modules_to_save`, biases and resized embeddings
    rows: dict[str, TokenRows]

    def touches(self, names: tuple[str, ...] | None) -> bool:
        """Returns whether it changes any of these weights.

        Token rows do not count, since they change a tied head and embedding alike.
        """
        return any(name in self.pairs or name in self.whole for name in names or ())


def why_not_plain_lora(folder: Path) -> str | None:
    """Says why the adapter is more than matrices to add and tensors to replace, if it is."""
    config: Any = PeftConfig.from_pretrained(str(folder))
    if config.peft_type != "LORA" or config.layer_replication or config.alora_invocation_tokens:
        return "it is not a plain LoRA adapter"
    if config.init_lora_weights not in (True, False, "gaussian", "eva", "orthogonal"):
        return f"`{config.init_lora_weights}` changes the model's own weights"
    if not (folder / WEIGHTS).is_file():
        return "the adapter is not stored as safetensors"
    for name, weight in _read_tensors(folder).items():
        is_matrix = _LORA_MATRIX.fullmatch(name) and len(weight.shape) == 2
        if "lora_" in name and not is_matrix:
            return f"the adapter holds `{name}`"
    return None


def read_adapter(folder: Path, tuned: Any) -> Adapter:
    """Describes the adapter in `folder`. `tuned` is the PEFT model that has loaded it."""
    if reason := why_not_plain_lora(folder):
        raise NotStreamable(reason)
    whole = {name: weight for name, weight in _read_tensors(folder).items() if "lora_" not in name}
    rows = _take_token_rows(whole, tuned.peft_config[_DEFAULT])
    if unknown := [name for name in whole if "trainable_tokens" in name]:
        raise NotStreamable(f"the adapter holds `{unknown[0]}`")

    # PEFT has already worked out each layer's scale, and which of the experts' weights a pair belongs to.
    pairs = {}
    for name, layer in tuned.get_base_model().named_modules():
        if isinstance(layer, LoraLayer):
            own_name = layer.parameter_name if isinstance(layer, ParamWrapper) else "weight"
            pairs[f"{name.replace('.base_layer', '')}.{own_name}"] = _pair_of(layer)
    return Adapter(pairs, whole, rows)


def _read_tensors(folder: Path) -> Weights:
    return {
        name.removeprefix("base_model.model.").replace(".base_layer.", "."): weight
        for name, weight in read_file(folder / WEIGHTS).items()
        if not re.search(r"\.(modules_to_save|original_module)\.", name)  # duplicates of other keys
    }


def _pair_of(layer: Any) -> Pair:
    scale = layer.scaling[_DEFAULT]
    if _DEFAULT in layer.lora_embedding_A:
        a, b = layer.lora_embedding_A[_DEFAULT], layer.lora_embedding_B[_DEFAULT]
        return Pair(a.detach().float(), b.detach().float(), scale, transposed=True)
    a, b = (each[_DEFAULT].weight.detach().float() for each in (layer.lora_A, layer.lora_B))
    if not hasattr(layer, "num_experts") or layer.get_param().ndim == 2:
        return Pair(a, b, scale, transposed=layer.fan_in_fan_out)
    # PEFT stores the experts' A as [experts * rank, inputs], and their B as [outputs, rank * experts].
    a = a.unflatten(0, (layer.num_experts, -1))
    b = b.unflatten(1, (-1, layer.num_experts)).permute(2, 0, 1)
    return Pair(a, b, scale, transposed=getattr(layer.get_base_layer(), "is_transposed", False))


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


def merge(weights: Weights, adapter: Adapter, tie: tuple[str, str] | None) -> Weights:
    """Returns the merged weights, each computed only when it is loaded.

    `tie` names a head and the embedding that it is tied to. LoRA on one of those leaves the other
    unchanged, so merging unties them.
    """
    weights = dict(weights)

    def base(name: str) -> Weight:
        if name not in weights:
            raise NotStreamable(f"the model's files have no `{name}`")
        return weights[name]

    for name, rows in adapter.rows.items():
        if tie and name == tie[0]:
            raise NotStreamable("the adapter trains rows of a tied head")
        weights[name] = base(name).computed_by(partial(rows.put_into, base(name)), rows.shape_of(base(name)))
        if tie and name == tie[1] and tie[0] in weights:  # stored twice, though tied
            weights[tie[0]] = replace(weights[name], shard=weights[tie[0]].shard)
    if tie and adapter.touches(tie):
        head, embedding = tie
        weights[head] = base(embedding)
    for name, weight in adapter.whole.items():
        weights[name] = base(name).computed_by(weight.load, weight.shape)
    for name, pair in adapter.pairs.items():
        if base(name).shape != pair.weight_shape:
            raise NotStreamable(f"the adapter of `{name}` has another shape than the model's weight")
        weights[name] = base(name).computed_by(partial(pair.added_to, base(name)))
    return weights
