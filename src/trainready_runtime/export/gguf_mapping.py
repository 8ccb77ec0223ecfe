"""Turns a model's settings, weights and adapters into GGUF's, by the mapping in its family's file.

Except in `why_foreign`, every `config` is the text model's.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from gguf import GGUFType, GGUFWriter, Keys
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from trainready_runtime.core.errors import Failure
from trainready_runtime.core.protocol import MERGED_HINT
from trainready_runtime.export.adapters import Adapter
from trainready_runtime.models.families import family_of
from trainready_runtime.models.gguf import GgufMapping
from trainready_runtime.models.weights import Weight, Weights, held

WHOLE_HINT = "`--format gguf` writes the model with the adapter merged in"
_ROPE_TYPES = ("default", "linear", "yarn", "llama3")


def why_foreign(config: Any) -> str | None:
    """Says why the model needs llama.cpp's own converter, if it does. `config` is the whole model's."""
    text = config.get_text_config()
    if not _find_mapping(config) or not _find_mapping(text):
        return f"trainready does not write `{config.model_type}` itself"
    if "AutoModelForCausalLM" in getattr(config, "auto_map", {}):
        return "the model brings code of its own"
    kind = _mapping(text).rope_parameters(text)["rope_type"]
    return None if kind in _ROPE_TYPES else f"its RoPE is of type `{kind}`"


def ignored_window(config: Any) -> int | None:
    """Returns the sliding window that llama.cpp ignores, if any. Its results are exact only within it."""
    mapping = _find_mapping(config)
    return mapping.context_limit(config) if mapping else None


def describe(config: Any) -> GGUFWriter:
    """Returns a writer that holds the model's settings."""
    mapping = _mapping(config)
    writer = GGUFWriter(None, mapping.architecture)
    mapping.write_settings(writer, config)
    return writer


def tensors(config: Any, weights: Weights) -> Weights:
    """Returns the model's weights under GGUF's names and in its layout."""
    mapping, converted = _mapping(config), {}
    for stored, weight in weights.items():
        if name := mapping.name_of(stored):
            converted[name] = rearranged(config, name, weight)
    if config.tie_word_embeddings:
        converted.pop("output.weight", None)
    elif mapping.needs_tied_head:
        cause = f"llama.cpp has no `{config.model_type}` whose head differs from its embedding"
        raise Failure(cause, blame="input", hint=MERGED_HINT)
    rope = mapping.rope_parameters(config)
    if rope["rope_type"] == "llama3":  # llama.cpp divides each frequency by a factor of its own
        dim = mapping.head_dim(config)
        unscaled = rope["rope_theta"] ** -(torch.arange(0, dim, 2) / dim)
        converted["rope_freqs.weight"] = held(unscaled / ROPE_INIT_FUNCTIONS["llama3"](config)[0])
    return converted


def adapter_tensors(config: Any, adapter: Adapter) -> tuple[GGUFWriter, Weights]:
    """Returns the settings and the tensors of a GGUF adapter.

    llama.cpp scales each pair by one common alpha over the pair's rank, so any other scale is folded into B.
    """
    tied = ("embed_tokens.weight", "lm_head.weight") if config.tie_word_embeddings else ()
    unsupported = [*adapter.whole, *adapter.rows, *(name for name in adapter.pairs if name.endswith(tied))]
    if unsupported:
        cause = f"the adapter changes `{unsupported[0]}` in a way that a GGUF adapter cannot hold"
        raise Failure(cause, blame="input", hint=WHOLE_HINT)
    alpha = next(pair.scale * pair.a.shape[0] for pair in adapter.pairs.values())
    writer, converted = GGUFWriter(None, _mapping(config).architecture), {}
    writer.add_type(GGUFType.ADAPTER)
    writer.add_string(Keys.Adapter.TYPE, "lora")
    writer.add_float32(Keys.Adapter.LORA_ALPHA, alpha)
    for stored, pair in adapter.pairs.items():
        if name := name_of(config, stored):
            a = pair.a.load().T.contiguous() if pair.embedding else pair.a.load()
            b = pair.b.load().float() * (pair.scale * pair.a.shape[0] / alpha)
            converted[f"{name}.lora_a"] = held(a)
            converted[f"{name}.lora_b"] = rearranged(config, name, held(b))
    return writer, converted


def name_of(config: Any, stored: str) -> str | None:
    """Returns a weight's GGUF name, or None for what the text model does not read."""
    return _mapping(config).name_of(stored)


def rearranged(config: Any, name: str, weight: Weight, *, back: bool = False) -> Weight:
    """Converts a weight into the GGUF tensor `name`, or `back` from it."""
    convert = _mapping(config).conversion(config, name, back=back)
    if convert is None:
        return weight
    return replace(weight, load=lambda: convert(weight.load().float()))


def _find_mapping(config: Any) -> GgufMapping | None:
    family = family_of(config.model_type)
    return family.gguf if family else None


def _mapping(config: Any) -> GgufMapping:
    mapping = _find_mapping(config)
    assert mapping, "`why_foreign` comes first"
    return mapping
