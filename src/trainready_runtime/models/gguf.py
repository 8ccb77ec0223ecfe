"""How a family's settings and weights are written for llama.cpp."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

if TYPE_CHECKING:
    from gguf import GGUFWriter

Conversion = Callable[[Tensor], Tensor]

_STORED_NAME = re.compile(r"(?:(?:language_)?model\.)*(?:layers\.(\d+)\.(?:\w+\.)?)?(\w+)\.(weight|bias)")


class GgufMapping:
    """The mapping of a model that is laid out like Llama. A family that differs overrides what differs.

    Every `config` here is the text model's.
    """

    names: ClassVar[Mapping[str, str]] = {
        "embed_tokens": "token_embd",
        "norm": "output_norm",
        "lm_head": "output",
        "q_proj": "attn_q",
        "k_proj": "attn_k",
        "v_proj": "attn_v",
        "o_proj": "attn_output",
        "q_norm": "attn_q_norm",
        "k_norm": "attn_k_norm",
        "gate_proj": "ffn_gate",
        "up_proj": "ffn_up",
        "down_proj": "ffn_down",
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": "ffn_norm",
    }
    needs_tied_head = False  # whether llama.cpp always uses the embedding as the head

    def __init__(self, architecture: str, *, interleaved_rope: bool = False) -> None:
        """`interleaved_rope` says that llama.cpp rotates neighbouring dimensions in this architecture."""
        self.architecture, self.interleaved_rope = architecture, interleaved_rope

    def write_settings(self, writer: GGUFWriter, config: Any) -> None:
        """Writes the sizes and the settings of RoPE."""
        from gguf import RopeScalingType  # here, since training imports this module too

        writer.add_block_count(config.num_hidden_layers)
        writer.add_context_length(self.context_limit(config) or config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self.head_dim(config))
        writer.add_value_length(self.head_dim(config))
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        rope = self.rope_parameters(config)
        writer.add_rope_dimension_count(self.head_dim(config))
        writer.add_rope_freq_base(rope["rope_theta"])
        if rope["rope_type"] in ("linear", "yarn"):
            writer.add_rope_scaling_type(RopeScalingType(rope["rope_type"]))
            writer.add_rope_scaling_factor(rope["factor"])
        if rope["rope_type"] == "yarn":
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])

    def name_of(self, stored: str) -> str | None:
        """Returns a weight's GGUF name, or None for what the text model does not read, such as a tower."""
        match = _STORED_NAME.fullmatch(stored)
        if not match or match[2] not in self.names:
            return None
        layer, module, kind = match.groups()
        prefix = f"blk.{layer}." if layer else ""
        return f"{prefix}{self.names[module]}.{kind}"

    def conversion(self, config: Any, name: str, *, back: bool) -> Conversion | None:
        """Returns the function that turns a weight into the GGUF tensor `name`, or `back`, if they differ."""
        if not self.interleaved_rope or not re.search(r"attn_[qk]\.", name):
            return None
        # transformers pairs dimension i of a head with i + dim/2; llama.cpp pairs 2i with 2i + 1.
        half = self.head_dim(config) // 2
        shape = (-1, half, 2) if back else (-1, 2, half)
        return lambda tensor: torch.unflatten(tensor, 0, shape).transpose(1, 2).flatten(0, 2)

    def ignored_window(self, config: Any) -> int | None:
        """Returns the model's sliding window, if it has one that llama.cpp does not apply."""
        return None

    def context_limit(self, config: Any) -> int | None:
        """Returns the context within which llama.cpp is exact, if that is shorter than the model's."""
        window = self.ignored_window(config)
        return window if window and window < config.max_position_embeddings else None

    def rope_parameters(self, config: Any) -> Mapping[str, Any]:
        return dict(config.rope_parameters)

    def head_dim(self, config: Any) -> int:
        return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)
