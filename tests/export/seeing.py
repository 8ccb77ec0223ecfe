"""Tiny image-text models that llama.cpp can run, with an adapter that a run on images could have left."""

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoTokenizer

from tests.export.parts import _fitted_to_llama_cpp, tokenizer_of
from tests.runtime.image_models import save_image_model
from tests.runtime.tiny import config_of
from trainready_runtime.data.processor import Processor

TILE = 128  # SmolVLM's; at a few pixels, the filter that resizes an image would matter too much
_SIGLIP = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN = {"hidden_size": 32, "intermediate_size": 48, "depth": 2, "num_heads": 2, "out_hidden_size": 128}
_QWEN |= {"num_position_embeddings": 36}
_GEMMA4 = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
_GEMMA4 |= {"intermediate_size": 48}
_VISION = {
    "idefics3": _SIGLIP | {"image_size": TILE, "patch_size": 32},
    "gemma3": _SIGLIP,
    "qwen3_vl": _QWEN | {"deepstack_visual_indexes": [1]},
    "qwen3_5": _QWEN,
    "gemma4": _GEMMA4 | {"use_clipped_linears": True},
    "gemma4 with experts": _GEMMA4 | {"standardize": True},
}
# SmolVLM's own template leaves out the space after the role when an image follows.
_SMOLVLM_TEMPLATE = (
    "{% for m in messages %}{{ m.role | capitalize }}:{% if m.content is string %} {{ m.content }}{% else %}"
    "{% if m.content[0].type != 'image' %} {% endif %}{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}\n"
)
# Ranges for Gemma 4's buffers. Layers that share an input have the same limits for it, as calibration would
# give them, and llama.cpp relies on that: it clamps the input in place.
_BUFFERS = {
    "input_min": (-0.8, -0.8),
    "input_max": (1.1, 1.1),
    "output_min": (-1.5, -0.5),
    "output_max": (0.5, 1.5),
    "std_bias": (-1, 1),
    "std_scale": (0.5, 1.5),
}


def save_seeing(folder, name="idefics3"):
    text = config_of(name).get_text_config()
    changes = _fitted_to_llama_cpp(text) | {"head_dim": 32, "max_position_embeddings": 1024}
    changes.pop("vocab_size_per_layer_input", None)
    tokenizer = tokenizer_of("gemma 4" if name.startswith("gemma") else "gpt-2")
    if len(tokenizer.tokenize("\n\n")) > 1:  # llama.cpp looks this token up for SmolVLM
        tokenizer.add_tokens(["\n\n"])
    tokenizer.chat_template = _SMOLVLM_TEMPLATE if name == "idefics3" else None
    if name.startswith("gemma"):
        changes |= {"sliding_window": 96, "vocab_size": 768, "vocab_size_per_layer_input": 768}
    if name.startswith("qwen"):
        frequencies = int(16 * text.rope_parameters.get("partial_rotary_factor", 1))
        sections = [len(range(axis, frequencies, 3)) for axis in range(3)]
        changes["rope_parameters"] = text.rope_parameters | {"mrope_section": sections}
    options = {"text": changes, "vision": _VISION[name]}
    if name == "idefics3":
        options["image_processor"] = {
            "size": {"longest_edge": 2 * TILE},
            "max_image_size": {"longest_edge": TILE},
        }
    save_image_model(folder, name, tokenizer=tokenizer, **options)

    if name.startswith("gemma"):  # as their own templates do
        template = folder / "chat_template.jinja"
        template.write_text("{{ bos_token }}" + template.read_text())

    weights = load_file(folder / "model.safetensors")
    for key, tensor in weights.items():
        for ending, bounds in _BUFFERS.items():  # these start with values that have no effect
            if key.endswith(ending):
                tensor.uniform_(*bounds)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def save_run(folder, base, *, image_size=None, tower=True):
    """Saves an adapter. With `image_size` it has the processor beside it, as after a run on images."""
    model = AutoModelForImageTextToText.from_pretrained(base)
    decoder = {*model.get_decoder().modules()}
    targets = [
        name
        for name, module in model.model.named_modules(prefix="model")
        if isinstance(module, torch.nn.Linear) and (tower or module in decoder) and ".head." not in name
        if not name.endswith(("router.proj", "shared_expert_gate"))
    ]
    torch.manual_seed(1)
    model = get_peft_model(model, LoraConfig(r=4, lora_alpha=6, target_modules=targets))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.save_pretrained(folder)
    if image_size:
        Processor(base, tokenizer, image_size).save(folder)
    return folder
