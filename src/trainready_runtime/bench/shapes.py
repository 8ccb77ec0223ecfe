"""The shapes of the models that the benchmarks time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from transformers import AutoConfig


@dataclass(frozen=True)
class Shape:
    model_type: str
    sizes: dict[str, Any]  # where the model differs from transformers' defaults for its type

    def config(self) -> Any:
        return AutoConfig.for_model(
            self.model_type, dtype="bfloat16", bos_token_id=1, eos_token_id=2, pad_token_id=3, **self.sizes
        )

    def with_layers(self, count: int) -> Shape:
        return Shape(self.model_type, self.sizes | {"num_hidden_layers": count})


def llama(layers: int, hidden: int, mlp: int, heads: int, kv_heads: int, vocab: int, *, tied: bool) -> Shape:
    sizes = {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 2**17,
        "rms_norm_eps": 1e-5,
    }
    return Shape("llama", sizes)


_QWEN_MARKER_IDS = {
    "image_token_id": 4,
    "video_token_id": 5,
    "vision_start_token_id": 6,
    "vision_end_token_id": 7,
}
_GEMMA_4 = {"final_logit_softcapping": 30.0, "head_dim": 256, "global_head_dim": 512}

SHAPES = {
    "Llama-3.1-8B": llama(32, 4096, 14336, 32, 8, 128256, tied=False),
    "Llama-3.2-1B": llama(16, 2048, 8192, 32, 8, 128256, tied=True),
    "SmolLM2-135M": llama(30, 576, 1536, 9, 3, 49152, tied=True),
    "Qwen3.5-9B": Shape("qwen3_5_text", {}),
    "Qwen3.5-9B-vision": Shape("qwen3_5", {"vision_config": {"out_hidden_size": 4096}, **_QWEN_MARKER_IDS}),
    "Qwen3.5-2B": Shape(
        "qwen3_5_text",
        {
            "num_hidden_layers": 24,
            "hidden_size": 2048,
            "intermediate_size": 6144,
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "linear_num_value_heads": 16,
            "tie_word_embeddings": True,
        },
    ),
    "Qwen3.5-27B": Shape(
        "qwen3_5_text",
        {
            "num_hidden_layers": 64,
            "hidden_size": 5120,
            "intermediate_size": 17408,
            "num_attention_heads": 24,
            "linear_num_value_heads": 48,
        },
    ),
    "Gemma-4-12B": Shape(
        "gemma4_text",
        {
            **_GEMMA_4,
            "num_hidden_layers": 48,
            "hidden_size": 3840,
            "intermediate_size": 15360,
            "num_attention_heads": 16,
            "num_key_value_heads": 8,
            "num_global_key_value_heads": 1,
            "attention_k_eq_v": True,
            "sliding_window": 1024,
            "hidden_size_per_layer_input": 0,
        },
    ),
    "Gemma-4-E2B": Shape(
        "gemma4_text",
        {
            **_GEMMA_4,
            "num_hidden_layers": 35,
            "hidden_size": 1536,
            "intermediate_size": 6144,
            "num_attention_heads": 8,
            "num_key_value_heads": 1,
            "num_kv_shared_layers": 20,
            "use_double_wide_mlp": True,
            "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
        },
    ),
    "Qwen3-30B-A3B": Shape(
        "qwen3_moe",
        {
            "num_hidden_layers": 48,
            "hidden_size": 2048,
            "moe_intermediate_size": 768,
            "num_attention_heads": 32,
            "num_key_value_heads": 4,
            "head_dim": 128,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "norm_topk_prob": True,
        },
    ),
}
SHAPES["Qwen3-30B-A3B-12-layers"] = SHAPES["Qwen3-30B-A3B"].with_layers(12)
# For `trainready bench`, which must fit a small disk. Six layers hold both kinds of Gemma's attention.
SHAPES["Gemma-4-12B-6-layers"] = SHAPES["Gemma-4-12B"].with_layers(6)
SHAPES["Qwen3-30B-A3B-2-layers"] = SHAPES["Qwen3-30B-A3B"].with_layers(2)
