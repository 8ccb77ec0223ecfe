"""Quantised weights: which checkpoints can be trained, and which layers bitsandbytes quantises."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.nn import Linear
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.auto import AutoHfQuantizer
from transformers.quantizers.base import get_keys_to_not_convert
from transformers.quantizers.quantizers_utils import should_convert_module

from trainready_runtime.core.errors import Failure, describe
from trainready_runtime.core.protocol import Feature
from trainready_runtime.core.settings import Settings
from trainready_runtime.models.structure import is_within, structure_of

# These formats have no backward pass, so transformers unpacks them to 16 bits as it loads.
DEQUANTIZED = ("mxfp4", "fp8")
NF4_BLOCK = 64  # weights that share a scale
_ORIGINAL = "give the 16-bit model that it was made from"


def stored_quantization(config: Any) -> str | None:
    """Returns how the checkpoint is quantised: `4-bit` for bitsandbytes' NF4 and FP4, else the method."""
    stored = _stored_options(config)
    if not stored:
        return None
    return "4-bit" if stored.get("load_in_4bit") else str(stored.get("quant_method", "an unknown method"))


def _stored_options(config: Any) -> dict[str, Any]:
    """Returns `quantization_config`, which is a dict in a file and an object in a loaded model."""
    stored = getattr(config, "quantization_config", None) or {}
    return stored if isinstance(stored, dict) else dict(stored.to_dict())


def choose_four_bit(settings: Settings, config: Any, disabled: Mapping[Feature, str]) -> bool:
    """Decides whether the frozen weights are in 4 bits. Refuses what the checkpoint or machine cannot do."""
    stored = stored_quantization(config)
    asked = settings.four_bit or settings.method == "qlora"
    in_bitsandbytes = stored in ("4-bit", "bitsandbytes")
    if "four_bit" in disabled and (asked or in_bitsandbytes or settings.optimizer == "adamw-8bit"):
        flags = [_without_four_bit(settings)] if asked else []
        if settings.optimizer == "adamw-8bit":
            flags.append("--optimizer adamw")
        other = _ORIGINAL if in_bitsandbytes else f"`{' '.join(flags)}` needs none"
        raise Failure(
            f"this run needs bitsandbytes, which does not work here: {disabled['four_bit']}",
            blame="machine",
            hint=f"`trainready doctor` says how to get it back; {other}",
        )
    if stored and not in_bitsandbytes and stored not in DEQUANTIZED:
        _require_backward_pass(settings.model, config, stored)
    if stored and (settings.method == "full" or (asked and stored not in ("4-bit", "fp8"))):
        raise already_quantized(settings, config)
    return asked or stored == "4-bit"


def already_quantized(settings: Settings, config: Any) -> Failure:
    """Returns the error for a run that would have to change the weights of a quantised checkpoint."""
    stored = stored_quantization(config)
    return Failure(
        f"`{settings.model}` is already quantised ({stored}), so its weights can only stay as they are",
        blame="input",
        hint=f"train an adapter on them with `{_without_four_bit(settings)}`, or {_ORIGINAL}",
    )


def _without_four_bit(settings: Settings) -> str:
    """Returns the flags that turn this run into plain LoRA."""
    flags = ["--method lora"] if settings.method in ("qlora", "full") else []
    if settings.four_bit:
        flags.append("--no-four-bit")
    return " ".join(flags)


def _require_backward_pass(name: str, config: Any, stored: str) -> None:
    try:
        quantizer = AutoHfQuantizer.from_config(config.quantization_config, pre_quantized=True)
        quantizer.validate_environment(device_map=None, weights_only=True)
        trainable = quantizer.is_trainable
    except Exception as error:  # each quantiser refuses in its own way
        cause = f"`{name}` is quantised with {stored}, which cannot be loaded here: {describe(error)}"
        raise Failure(cause, blame="input", hint=_ORIGINAL) from error
    if not trainable:
        cause = f"`{name}` is quantised with {stored}, which works only for inference"
        raise Failure(cause, blame="input", hint=_ORIGINAL)


def skipped_modules(meta_model: Any, *, images: bool = False) -> list[str]:
    """Lists the linear layers left in 16 bits: the head, routers, and those read directly or unaligned.

    In a run with `images` the vision tower is among them, as it is in the engine.
    """
    if stored_quantization(meta_model.config) not in (None, *DEQUANTIZED):
        skipped = _stored_options(meta_model.config).get("llm_int8_skip_modules")
        return list(skipped or get_keys_to_not_convert(meta_model))
    parts = structure_of(meta_model)
    # On a CPU, bitsandbytes dequantises wrongly where a block of weights spans two rows.
    unaligned = [
        name
        for name, module in meta_model.named_modules()
        if type(module) is Linear and module.in_features % NF4_BLOCK and not is_within(name, parts.towers)
    ]
    towers = parts.vision_towers if images else []
    return [*get_keys_to_not_convert(meta_model), *parts.routers, *parts.read_directly, *unaligned, *towers]


def quantizable_parameters(meta_model: Any, *, images: bool = False) -> int:
    """Counts the weights that bitsandbytes quantises: linear layers, but no embeddings or stacked experts."""
    skipped = skipped_modules(meta_model, images=images)
    return sum(
        module.weight.numel()
        for name, module in meta_model.named_modules()
        if (type(module) is Linear or isinstance(module, Conv1D)) and should_convert_module(name, skipped)
    )
