"""The models whose structure we know, read off transformers' own modules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, get_args

from torch import Tensor

from trainready_kernels import Activation, Operations
from trainready_runtime.ops.attention import Heads

# SmolLM 1 and 2 are `llama`; `gemma3` is Gemma 3 with its vision tower, which stays frozen and unused.
FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "gemma3", "smollm3")
PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
ALL_LINEAR = "all-linear"

Attend = Callable[[Heads, Tensor, Tensor, Tensor], Tensor]
Tables = tuple[Tensor, Tensor]  # RoPE's cosines and sines, each [1, tokens, width]


def why_generic(config: Any, targets: Sequence[str] = ()) -> str | None:
    text = config.get_text_config()
    if config.model_type not in FAMILIES:
        return f"we have no kernels for `{config.model_type}`"
    if "AutoModelForCausalLM" in getattr(config, "auto_map", {}):
        return "the model brings code of its own"
    if activation(text) not in get_args(Activation):
        return f"we have no kernel for the activation `{activation(text)}`"
    if getattr(text, "use_bidirectional_attention", False):
        return "its attention is not causal"
    if quantization(config) not in (None, "4-bit"):
        return f"its weights are quantised with {quantization(config)}"
    if others := [target for target in targets if target not in (*PROJECTIONS, ALL_LINEAR)]:
        return f"`{others[0]}` is not one of the seven projections"
    return None


def quantization(config: Any) -> str | None:
    """How the checkpoint is stored: `4-bit` for bitsandbytes' NF4 and FP4, else the method's name."""
    stored = getattr(config, "quantization_config", None)
    if not stored:
        return None
    stored = stored if isinstance(stored, dict) else stored.to_dict()
    return "4-bit" if stored.get("load_in_4bit") else str(stored.get("quant_method", "an unknown method"))


def activation(text_config: Any) -> Any:
    gemma2_on = text_config.model_type in ("gemma2", "gemma3_text")
    return text_config.hidden_activation if gemma2_on else text_config.hidden_act


def final_softcap(text_config: Any) -> float | None:
    return (
        getattr(text_config, "final_logit_softcapping", None) if "gemma" in text_config.model_type else None
    )


def norm_factors(norm: Any) -> tuple[Tensor, float]:
    if hasattr(norm, "variance_epsilon"):
        return norm.weight, norm.variance_epsilon
    return 1 + norm.weight.float(), norm.eps  # Gemma stores the difference from one


def rotates_first(attention: Any) -> bool:
    """Whether RoPE is the first thing that happens to q and k."""
    return _rotates(attention) and not hasattr(attention, "q_norm")


def _rotates(attention: Any) -> bool:
    return getattr(attention, "use_rope", True)  # SmolLM 3 leaves it out of every fourth layer


def mix(
    attention: Any, operations: Operations, tables: Tables | None, attend: Attend, *projected: Tensor
) -> Tensor:
    """All between a layer's projections of q, k and v and its `o_proj`; without tables, all after RoPE."""
    q, k, v = (x.view(len(x), -1, attention.head_dim) for x in projected)
    if hasattr(attention, "q_norm"):
        q = operations.rms_norm(q, *norm_factors(attention.q_norm))
        k = operations.rms_norm(k, *norm_factors(attention.k_norm))
    if tables and _rotates(attention):
        rotated = operations.rope(q[None].transpose(1, 2), k[None].transpose(1, 2), *tables)
        q, k = (x.transpose(1, 2).squeeze(0) for x in rotated)
    config = attention.config
    window = (
        config.sliding_window
        if config.model_type == "mistral"
        else getattr(attention, "sliding_window", None)
    )
    softcap = attention.attn_logit_softcapping if config.model_type == "gemma2" else None
    return attend(Heads(attention.layer_idx, attention.scaling, window, softcap), q, k, v).flatten(1)
