"""The fast-path families as llama.cpp knows them: their settings, and their weights by name and order."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from gguf import GGUFType, GGUFWriter, Keys, RopeScalingType
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from trainready_runtime.core.errors import Failure
from trainready_runtime.core.protocol import MERGED_HINT
from trainready_runtime.export.adapters import Adapter
from trainready_runtime.models.families import FAMILIES
from trainready_runtime.models.weights import Weight, Weights, held

ARCHITECTURES = {
    "llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "gemma": "gemma",
    "gemma2": "gemma2", "gemma3_text": "gemma3", "smollm3": "smollm3",
}  # fmt: skip
WHOLE_HINT = "`--format gguf` writes the model with the adapter merged in"
_LAYERS_OF_27B = {"gemma2": 46, "gemma3_text": 62}
_STORED = re.compile(r"(?:(?:language_)?model\.)*(?:layers\.(\d+)\.(?:\w+\.)?)?(\w+)\.(weight|bias)")
_NAMES = {
    "embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output",
    "q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v", "o_proj": "attn_output",
    "q_norm": "attn_q_norm", "k_norm": "attn_k_norm",
    "gate_proj": "ffn_gate", "up_proj": "ffn_up", "down_proj": "ffn_down",
    "input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm",
}  # fmt: skip
_FOUR_NORMS = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


def why_foreign(config: Any) -> str | None:
    """Why it takes llama.cpp's own converter. `config` is the whole model's."""
    if config.model_type not in FAMILIES:
        return f"trainready does not write `{config.model_type}` itself"
    if "AutoModelForCausalLM" in getattr(config, "auto_map", {}):
        return "the model brings code of its own"
    kind = _rope(config.get_text_config())["rope_type"]
    return None if kind in ("default", "linear", "yarn", "llama3") else f"its RoPE is of type `{kind}`"


def ignored_window(config: Any) -> int | None:
    """Outside Gemma llama.cpp attends to all tokens, which is the same only within the window."""
    window = getattr(config, "sliding_window", None)
    slides = config.model_type == "mistral" or "sliding_attention" in getattr(config, "layer_types", ())
    ignored = slides and "gemma" not in config.model_type
    return window if ignored and window and window < config.max_position_embeddings else None


def describe(config: Any) -> GGUFWriter:
    """`config` is the text model's."""
    writer = GGUFWriter(None, ARCHITECTURES[config.model_type])
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(ignored_window(config) or config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(_head_width(config))
    writer.add_value_length(_head_width(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    _describe_rope(writer, config)
    if config.model_type in _LAYERS_OF_27B:
        _describe_gemma(writer, config)
    return writer


def _describe_gemma(writer: GGUFWriter, config: Any) -> None:
    kinds = [*config.layer_types, "full_attention"]
    if period := kinds.index("full_attention"):  # every so many layers, one has no window
        writer.add_sliding_window(config.sliding_window)
        writer.add_sliding_window_pattern(period + 1)
    if local := config.rope_parameters.get("sliding_attention"):
        writer.add_rope_freq_base_swa(local["rope_theta"])
    if config.model_type == "gemma2" and config.attn_logit_softcapping:
        writer.add_attn_logit_softcapping(config.attn_logit_softcapping)
    if config.final_logit_softcapping:
        writer.add_final_logit_softcapping(config.final_logit_softcapping)


def _describe_rope(writer: GGUFWriter, config: Any) -> None:
    rope = _rope(config)
    writer.add_rope_dimension_count(_head_width(config))
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def tensors(config: Any, weights: Weights) -> Weights:
    converted = {}
    for stored, weight in weights.items():
        if name := name_of(config, stored):
            converted[name] = rearranged(config, name, weight)
    if config.tie_word_embeddings:
        converted.pop("output.weight", None)
    elif config.model_type in ("gemma", "gemma2"):
        cause = f"llama.cpp has no `{config.model_type}` whose head differs from its embedding"
        raise Failure(cause, blame="input", hint=MERGED_HINT)
    if _rope(config)["rope_type"] == "llama3":  # llama.cpp divides each frequency by a factor of its own
        width = _head_width(config)
        plain = _rope(config)["rope_theta"] ** -(torch.arange(0, width, 2) / width)
        factors = plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0]
        converted["rope_freqs.weight"] = held(factors)
    return converted


def adapter_tensors(config: Any, adapter: Adapter) -> tuple[GGUFWriter, Weights]:
    """llama.cpp scales by one alpha over each pair's rank; what that leaves goes into B."""
    shared = ("embed_tokens.weight", "lm_head.weight") if config.tie_word_embeddings else ()
    if others := [*adapter.whole, *adapter.rows, *(name for name in adapter.pairs if name.endswith(shared))]:
        cause = f"the adapter changes `{others[0]}` in a way that a GGUF adapter cannot hold"
        raise Failure(cause, blame="input", hint=WHOLE_HINT)
    alpha = next(pair.scale * pair.a.shape[0] for pair in adapter.pairs.values())
    writer, converted = GGUFWriter(None, ARCHITECTURES[config.model_type]), {}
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
    """None for what the text model does not read, such as a vision tower."""
    names = _NAMES | (_FOUR_NORMS if config.model_type in _LAYERS_OF_27B else {})
    match = _STORED.fullmatch(stored)
    if not match or match[2] not in names:
        return None
    return f"{f'blk.{match[1]}.' if match[1] else ''}{names[match[2]]}.{match[3]}"


def rearranged(config: Any, name: str, weight: Weight, *, back: bool = False) -> Weight:
    def through(change: Callable[[Tensor], Tensor]) -> Weight:
        return replace(weight, load=lambda: change(weight.load().float()))

    architecture = ARCHITECTURES[config.model_type]
    if architecture.startswith("gemma"):
        offset = float(name.endswith("norm.weight"))  # Gemma stores a norm's difference from one
        last_of_query = {"gemma2": "attn_q.weight", "gemma3": "attn_q_norm.weight"}.get(architecture, ())
        factor = _query_factor(config) if name.endswith(last_of_query) else 1.0
        if (offset, factor) != (0, 1):
            return through(lambda tensor: tensor / factor - offset if back else (tensor + offset) * factor)
    elif architecture in ("llama", "smollm3") and re.search(r"attn_[qk]\.", name):
        # transformers turns a head's first half against its second; llama.cpp turns neighbours.
        parts = (2, _head_width(config) // 2)[:: -1 if back else 1]
        return through(lambda tensor: torch.unflatten(tensor, 0, (-1, *parts)).transpose(1, 2).flatten(0, 2))
    return weight


def _query_factor(config: Any) -> float:
    """llama.cpp infers Gemma's attention scale from its depth. The factor is 1 in Google's own models."""
    largest = config.num_hidden_layers == _LAYERS_OF_27B[config.model_type]
    inferred = config.hidden_size // config.num_attention_heads if largest else _head_width(config)
    return math.sqrt(inferred / config.query_pre_attn_scalar)


def _rope(config: Any) -> dict[str, Any]:
    return dict(config.rope_parameters.get("full_attention", config.rope_parameters))


def _head_width(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)
