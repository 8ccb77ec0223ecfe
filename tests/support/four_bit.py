"""NF4 checkpoints, with their values worked out without bitsandbytes' unpacking."""

import shutil

import torch
from bitsandbytes.functional import quantize_4bit
from bitsandbytes.nn import Linear4bit
from transformers import AutoConfig, BitsAndBytesConfig

from trainready_runtime.models.loading import auto_class


def rounded(weight):
    packed, state = quantize_4bit(weight, quant_type="nf4")
    codes = torch.stack([packed >> 4, packed & 15], dim=-1).flatten()[: weight.numel()].long()
    scales = state.absmax.repeat_interleave(state.blocksize)[: weight.numel()]
    return (state.code[codes] * scales).view_as(weight)


def save_packed_and_rounded(base, folder):
    """Saves `base` in NF4, and in fp32 with the same values. Returns the two folders."""
    model_class = auto_class(AutoConfig.from_pretrained(base))
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    packed = model_class.from_pretrained(base, dtype=torch.float32, quantization_config=nf4, device_map="cpu")
    plain = model_class.from_pretrained(base, dtype=torch.float32)
    for name, layer in packed.named_modules():
        if isinstance(layer, Linear4bit):
            weight = plain.get_submodule(name).weight
            weight.data = rounded(weight.data)
    folders = folder / "packed", folder / "rounded"
    for model, target in zip((packed, plain), folders, strict=True):
        shutil.copytree(base, target, ignore=shutil.ignore_patterns("*.safetensors*"))
        model.save_pretrained(target)
    return folders
