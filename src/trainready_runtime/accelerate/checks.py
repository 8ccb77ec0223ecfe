"""Refuses the models and the PEFT options that the engine would not compute exactly."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import fields
from typing import Any

from peft import LoraConfig, PeftModel
from peft.tuners.lora import LoraLayer
from torch import Tensor

from trainready_runtime.backends.family_check import CannotCheck, find_mismatch
from trainready_runtime.core.errors import Failure
from trainready_runtime.models import lora
from trainready_runtime.models.blocks.experts import Experts
from trainready_runtime.models.families import find_spec
from trainready_runtime.models.loading import dropout_options
from trainready_runtime.models.quantization import stored_quantization
from trainready_runtime.models.spec import ModelSpec
from trainready_runtime.models.structure import is_within, structure_of

# These choose the layers, the ranks, the scales and the initial values, or only describe the adapter.
# Any other option must have its default, so one that a later PEFT adds is refused and not ignored.
EXACT_OPTIONS = {
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora"),
    *("init_lora_weights", "loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    *("task_type", "peft_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "runtime_config", "ensure_weight_tying", "fan_in_fan_out"),
}
_OTHERWISE = "train this model without `accelerate`"


class CannotAccelerate(Failure):
    def __init__(self, reason: str, hint: str = _OTHERWISE) -> None:
        super().__init__(f"this model cannot be accelerated: {reason}", blame="input", hint=hint)

    def __str__(self) -> str:
        return f"{self.cause}\nhint: {self.hint}"  # it may be raised inside the user's forward pass


def checked_spec(model: Any) -> ModelSpec:
    """Returns the spec of a PEFT model, or raises if the engine cannot train its active adapter."""
    if not isinstance(model, PeftModel):
        hint = "add adapters first, with `model = peft.get_peft_model(model, peft.LoraConfig(...))`"
        if isinstance(getattr(model, "model", None), PeftModel):
            hint = "give its model, as in `trainready.accelerate(trainer.model)`"
        raise CannotAccelerate(f"it is a `{type(model).__name__}`, and not a `PeftModel`", hint)
    if len(model.active_adapters) != 1:
        raise CannotAccelerate("it has several active adapters", "choose one with `model.set_adapter(NAME)`")
    (adapter,) = model.active_adapters
    _check_options(model.peft_config[adapter])
    base: Any = model.get_base_model()
    if base.get_output_embeddings() is None:
        raise CannotAccelerate(f"`{type(base).__name__}` is not a causal language model")
    _check_placement(base)
    spec, why_not = find_spec(base)
    _check_adapters(model, adapter, spec)
    if not spec:
        raise CannotAccelerate(str(why_not))
    _check_base_model(base, spec)
    return spec


def check_family(model: Any) -> None:
    """Raises if the installed transformers computes this family differently than the engine does."""
    with suppress(CannotCheck):
        if mismatch := find_mismatch(model.get_base_model().config):
            raise CannotAccelerate(mismatch, "please report this, with your version of transformers")


def _check_options(config: Any) -> None:
    if type(config) is not LoraConfig:
        raise CannotAccelerate(f"it uses `{type(config).__name__}`, and only `LoraConfig` is supported")
    if config.task_type not in (None, "CAUSAL_LM"):
        raise CannotAccelerate("its `task_type` is not `CAUSAL_LM`")
    defaults = LoraConfig()
    for field in fields(config):
        value, default = getattr(config, field.name), getattr(defaults, field.name)
        if field.name not in EXACT_OPTIONS and value != default and (value or default):
            raise CannotAccelerate(
                f"the engine does not compute the LoRA option `{field.name}={value!r}`",
                f"set `{field.name}={default!r}`, or {_OTHERWISE}",
            )


def _check_placement(base: Any) -> None:
    devices = {parameter.device for parameter in base.parameters()}
    is_sharded = any(type(parameter.data) is not Tensor for parameter in base.parameters())
    if len(devices) > 1 or is_sharded or base.device.type == "meta":
        hint = "load the whole model on one device; `trainready train` can offload and shard a larger one"
        raise CannotAccelerate("its weights are sharded, offloaded or spread over several devices", hint)
    if base.device.type == "mps":
        raise CannotAccelerate("the engine does not run on Apple GPUs", "use `trainready.finetune` instead")


def _check_adapters(model: Any, adapter: str, spec: ModelSpec | None) -> None:
    base = model.get_base_model()
    if any(isinstance(layer, LoraLayer) and adapter in layer.lora_variant for layer in base.modules()):
        value = model.peft_config[adapter].init_lora_weights
        raise CannotAccelerate(f"`init_lora_weights={value!r}` changes how the adapter is computed")
    for name in "embedding", "head":
        table = base.get_input_embeddings() if name == "embedding" else base.get_output_embeddings()
        if isinstance(table, LoraLayer):
            raise CannotAccelerate(f"`target_modules` includes the {name}", f"leave it out, or {_OTHERWISE}")
    if not spec:
        return
    supported = {name.replace(".base_layer", "") for name in spec.lora_targets(base)}
    towers = structure_of(base).towers  # text never reaches their adapters
    for name in lora.adapted_names(model):
        if name not in supported and not is_within(name, towers):
            hint = f"leave it out of `target_modules` and `target_parameters`, or {_OTHERWISE}"
            raise CannotAccelerate(f"the engine has no adapters for `{name}`", hint)


def _check_base_model(base: Any, spec: ModelSpec) -> None:
    for name, parameter in base.named_parameters():
        if parameter.requires_grad and not {"lora_A", "lora_B"} & set(name.split(".")):
            hint = f"freeze it, or {_OTHERWISE}"
            raise CannotAccelerate(f"`{name}` requires a gradient, and the engine trains only adapters", hint)
    for name, value in dropout_options(base.config.get_text_config()).items():
        if value:
            hint = f"pass `{name}=0.0` to `from_pretrained`"
            raise CannotAccelerate(f"the engine does not compute the model's `{name}={value}`", hint)
    if stored_quantization(base.config) and any(isinstance(part, Experts) for part in spec.parts):
        hint = 'load it unquantized, or use `trainready.finetune(method="qlora", ...)`'
        raise CannotAccelerate("it is a quantized mixture of experts", hint)
