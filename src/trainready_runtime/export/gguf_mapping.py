"""Turns a model's settings, weights and adapters into GGUF's, by the mapping in its family's file.

Weights come under the names that they have in transformers' model, without those of its towers.
Unless it is called `whole_config`, a configuration is the text model's.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from gguf import GGUFType, GGUFWriter, Keys
from torch import Tensor

from trainready_runtime.core.errors import Failure
from trainready_runtime.core.protocol import MERGED_HINT
from trainready_runtime.export.adapters import Adapter
from trainready_runtime.models.families import family_of
from trainready_runtime.models.gguf import Fused, GateAndUp, GgufMapping, Transform
from trainready_runtime.models.weights import Weight, Weights, in_memory

WHOLE_HINT = "`--format gguf` writes the model with the adapter merged in"
HEAD, _EMBEDDING = "output.weight", "token_embd.weight"
_WEIGHT_NAME = re.compile(r"(?:model\.)?(?:[a-z]+_model\.)?(?:layers\.(?P<layer>\d+)\.)?(?P<name>.+)")


@dataclass(frozen=True)
class Target:
    """The GGUF tensors that one weight becomes."""

    names: Sequence[str]
    transforms: Sequence[Transform]
    fused: Fused | None  # how the weight is split, if there are several

    def tensors(self, weight: Weight) -> Weights:
        """Returns the GGUF tensors by name, each converted only when it is loaded."""

        def load(index: int) -> Tensor:
            return self.convert(weight.load())[index]

        shapes = [tuple(part.shape) for part in self.convert(torch.empty(weight.shape, device="meta"))]
        return {name: weight.computed_by(partial(load, n), shapes[n]) for n, name in enumerate(self.names)}

    def convert(self, tensor: Tensor) -> Sequence[Tensor]:
        for transform in self.transforms:
            tensor = transform.apply(tensor.float())
        return self.split(tensor)

    def split(self, tensor: Tensor) -> Sequence[Tensor]:
        return self.fused.split(tensor) if self.fused else [tensor]

    def restore(self, tensors: Weights) -> Tensor:
        """Returns the weight, given a GGUF file's tensors."""
        parts = [tensors[name].load() for name in self.names]
        tensor = self.fused.join(parts) if self.fused else parts[0]
        for transform in reversed(self.transforms):
            tensor = transform.undo(tensor)
        return tensor.contiguous()


def find_mapping(config: Any) -> GgufMapping | None:
    """Returns the family's mapping. A text model that exists only inside another has that one's family."""
    family = family_of(config.model_type) or family_of(config.model_type.removesuffix("_text"))
    return family.gguf if family else None


def why_needs_converter(whole_config: Any, weight_names: Iterable[str]) -> str | None:
    """Says why the model needs llama.cpp's own converter, if it does."""
    config = whole_config.get_text_config()
    if not find_mapping(whole_config) or not find_mapping(config):
        return f"trainready does not write `{whole_config.model_type}` itself"
    if "AutoModelForCausalLM" in getattr(whole_config, "auto_map", {}):
        return "the model brings code of its own"
    if reason := _mapping(config).why_unsupported(config):
        return reason
    unknown = [name for name in weight_names if not _find_target(config, name)]
    return f"trainready has no GGUF name for its weight `{unknown[0]}`" if unknown else None


def ignored_window(config: Any) -> int | None:
    """Returns the sliding window that llama.cpp ignores, if any. Its results are exact only within it."""
    mapping = find_mapping(config)
    return mapping.context_limit(config) if mapping else None


def describe(whole_config: Any) -> GGUFWriter:
    """Returns a writer that holds the model's settings."""
    config = whole_config.get_text_config()
    mapping = _mapping(config)
    writer = GGUFWriter(None, mapping.architecture)
    mapping.write_settings(writer, config)
    if whole_config is not config:
        mapping.write_tower_settings(writer, whole_config)
    return writer


def tensors(config: Any, weights: Weights) -> Weights:
    """Returns the model's weights under GGUF's names and in its layout."""
    mapping = _mapping(config)
    converted: Weights = {}
    for name, weight in weights.items():
        converted |= target_of(config, name).tensors(weight)
    if config.tie_word_embeddings:
        converted.pop(HEAD, None)
    elif mapping.needs_tied_head:
        cause = f"llama.cpp has no `{config.model_type}` whose head differs from its embedding"
        raise Failure(cause, blame="input", hint=MERGED_HINT)
    return converted | {name: in_memory(tensor) for name, tensor in mapping.extra_tensors(config).items()}


def adapter_tensors(config: Any, adapter: Adapter) -> tuple[GGUFWriter, Weights]:
    """Returns the settings and the tensors of a GGUF adapter.

    llama.cpp scales each pair by one common alpha over the pair's rank, so any other scale is folded into B.
    """
    _require_gguf_can_hold(config, adapter)
    alpha = next(pair.scale * pair.rank for pair in adapter.pairs.values())
    writer, converted = GGUFWriter(None, _mapping(config).architecture), {}
    writer.add_type(GGUFType.ADAPTER)
    writer.add_string(Keys.Adapter.TYPE, "lora")
    writer.add_float32(Keys.Adapter.LORA_ALPHA, alpha)
    for name, pair in adapter.pairs.items():
        target = target_of(config, name)
        a = pair.a.T if target.names[0] == _EMBEDDING else pair.a
        b = pair.b * (pair.scale * pair.rank / alpha)
        for transform in target.transforms:
            if transform.lora_matrix == "a":
                a = transform.apply(a)
            elif transform.lora_matrix == "b":
                b = transform.apply(b)
        for gguf_name, part in zip(target.names, target.split(b), strict=True):
            converted[f"{gguf_name}.lora_a"] = in_memory(a)
            converted[f"{gguf_name}.lora_b"] = in_memory(part)
    return writer, converted


def _require_gguf_can_hold(config: Any, adapter: Adapter) -> None:
    ignored = _mapping(config).ignores_adapter_on
    if config.tie_word_embeddings:
        ignored += ("embed_tokens.weight", "lm_head.weight")
    unsupported = [*adapter.whole, *adapter.rows, *(name for name in adapter.pairs if name.endswith(ignored))]
    if unsupported:
        cause = f"the adapter changes `{unsupported[0]}` in a way that a GGUF adapter cannot hold"
        raise Failure(cause, blame="input", hint=WHOLE_HINT)


def target_of(config: Any, full_name: str) -> Target:
    """Returns what a weight becomes in GGUF. Raises if the family's mapping does not know it."""
    target = _find_target(config, full_name)
    if not target:
        raise Failure(f"trainready has no GGUF name for `{full_name}`", blame="input", hint=MERGED_HINT)
    return target


def _find_target(config: Any, full_name: str) -> Target | None:
    mapping, match = _mapping(config), _WEIGHT_NAME.fullmatch(full_name)
    assert match
    name, fused = match["name"], None
    module, _, kind = name.rpartition(".")
    entry = mapping.names.get(name)
    if isinstance(entry, GateAndUp):
        names, fused = list(entry.names), entry
    elif entry:
        names = [entry]
    elif module in mapping.names and kind in ("weight", "bias"):
        names = [f"{mapping.names[module]}.{kind}"]
    else:
        return None
    prefix = f"blk.{match['layer']}." if match["layer"] else ""
    return Target([prefix + each for each in names], mapping.transforms(config, name), fused)


def _mapping(config: Any) -> GgufMapping:
    mapping = find_mapping(config)
    assert mapping, "`why_needs_converter` comes first"
    return mapping
