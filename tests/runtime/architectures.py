"""Tiny random checkpoints of multimodal models, mixtures of experts and fused layouts."""

import json

import torch
import transformers as hf

from tests.runtime.jobs import Listener, save_tiny_model
from trainready.cli.render.train_report import loading_code
from trainready_runtime.core.settings import Settings
from trainready_runtime.export.steps import Exporter

PLAIN = {
    "vocab_size": 272,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "pad_token_id": 260,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
TEXT = PLAIN | {"head_dim": 32}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN35 = TEXT | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
    },
}
GEMMA4 = TEXT | {
    "num_hidden_layers": 4,
    "global_head_dim": 64,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "out_hidden_size": 64,
    "num_position_embeddings": 16,
    "patch_size": 2,
}
GEMMA4_TOWER = TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16}

# The class that the checkpoint names, and its configuration.
ARCHITECTURES = {
    "qwen3.5": (
        "Qwen3_5ForConditionalGeneration",
        {"text_config": QWEN35, "vision_config": QWEN_TOWER, "tie_word_embeddings": True},
    ),
    "qwen3.5-moe": (
        "Qwen3_5MoeForConditionalGeneration",
        {
            "text_config": QWEN35 | EXPERTS | {"shared_expert_intermediate_size": 64},
            "vision_config": QWEN_TOWER,
            "tie_word_embeddings": True,
        },
    ),
    "gemma4": (
        "Gemma4ForConditionalGeneration",
        {
            "text_config": GEMMA4
            | {
                "vocab_size_per_layer_input": 272,
                "hidden_size_per_layer_input": 16,
                "num_kv_shared_layers": 2,
            },
            "vision_config": GEMMA4_TOWER,
            "audio_config": TOWER | {"output_proj_dims": 64},
        },
    ),
    "gemma4-moe": (
        "Gemma4ForConditionalGeneration",
        {
            "text_config": GEMMA4
            | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
            | {"hidden_size_per_layer_input": 0},
            "vision_config": GEMMA4_TOWER,
        },
    ),
    "gemma4-unified": (
        "Gemma4UnifiedForConditionalGeneration",
        {
            "text_config": GEMMA4,
            "vision_config": {"mm_embed_dim": 64, "output_proj_dims": 64, "mm_posemb_size": 16},
            "audio_config": {"audio_embed_dim": 64},
        },
    ),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {
            "text_config": TEXT,
            "vision_config": TOWER | {"image_size": 28, "patch_size": 14},
            "mm_tokens_per_image": 1,
        },
    ),
    "ministral3": (
        "Mistral3ForConditionalGeneration",
        {
            "text_config": TEXT | {"model_type": "ministral3"},
            "vision_config": TOWER | {"model_type": "pixtral", "head_dim": 16},
        },
    ),
    "qwen3-vl": (
        "Qwen3VLForConditionalGeneration",
        {"text_config": TEXT, "vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0]}},
    ),
    "smolvlm": (
        "Idefics3ForConditionalGeneration",
        {"text_config": TEXT | {"model_type": "llama"}, "vision_config": TOWER, "pad_token_id": 260},
    ),
    "qwen3-moe": ("Qwen3MoeForCausalLM", TEXT | EXPERTS),
    "glm4-moe": (
        "Glm4MoeForCausalLM",
        TEXT | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    ),
    "gpt-oss": ("GptOssForCausalLM", TEXT | LOCAL_EXPERTS),
    "granite-moe": ("GraniteMoeForCausalLM", PLAIN | LOCAL_EXPERTS),
    "phi3": ("Phi3ForCausalLM", PLAIN),
}


def save_architecture(folder, name):
    """With the byte tokenizer of `save_tiny_model`, and for a multimodal model a processor's file."""
    class_name, values = ARCHITECTURES[name]
    named = getattr(hf, class_name)
    save_tiny_model(folder)
    torch.manual_seed(0)
    named(named.config_class(**json.loads(json.dumps(values)))).bfloat16().save_pretrained(folder)
    if "vision_config" in values:
        (folder / "preprocessor_config.json").write_text('{"do_resize": false}')
    return folder


def load_named(folder, name):
    return getattr(hf, ARCHITECTURES[name][0]).from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=torch.arange(100, 116)[None]).logits


def exporter_of(model, adapter=None):
    exporter = Exporter(Listener(lambda event: None))
    source = {"revision": None, "origin": None, "tokenizer": None, "chat": False, "template": None}
    exporter.open(
        source | {"model": str(model), "adapter": adapter and str(adapter), "trust_remote_code": False}
    )
    return exporter


def merged(place, base, adapter):
    (folder := place.folder / "merged").mkdir()
    exporter = exporter_of(base, adapter)
    exporter.write_merged(str(folder), "f32")
    assert exporter.compare_folder(str(folder))["deviation"] < 0.05
    return folder


def run_printed_code(place, plan):
    """The variables that the code at the end of a run defines."""
    settings, variables = Settings(model=str(place.model), output=str(place.folder / "out")), {}
    exec("\n".join(loading_code(settings, plan)), variables)
    return variables
