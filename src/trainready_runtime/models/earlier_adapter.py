"""Loads the adapter of an earlier stage, ours or anyone's, so that training can go on from it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from peft import LoraConfig

from trainready_runtime.core.errors import Failure, describe, is_out_of_memory
from trainready_runtime.core.settings import Settings
from trainready_runtime.core.stages import ADAPTER_CONFIG, MERGE_HINT, read_object
from trainready_runtime.models import lora
from trainready_runtime.models.structure import structure_of

# The options that every backend computes exactly, or that do not affect the computation.
# Any other one must be off, which also covers the variants that later versions of PEFT add.
_SUPPORTED_OPTIONS = {
    "alpha_pattern", "auto_mapping", "base_model_name_or_path", "eva_config", "exclude_modules",
    "fan_in_fan_out", "inference_mode", "layers_pattern", "layers_to_transform", "lora_alpha", "lora_dropout",
    "megatron_core", "peft_type", "peft_version", "qalora_group_size", "r", "rank_pattern", "revision",
    "target_modules", "target_parameters", "task_type", "trainable_token_indices", "unsloth_fixed",
    "use_rslora",
}  # fmt: skip
# PiSSA, OLoRA, LoftQ and their like change the base weights when the adapter is made.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")


def require_plain_lora(folder: Path) -> None:
    """Refuses a folder that holds no adapter, or one that our backends would not compute exactly."""
    options = read_object(folder / ADAPTER_CONFIG)
    if "peft_type" not in options:
        hint = "give the `--output` folder of a run, one of its checkpoints, or a PEFT LoRA adapter"
        raise Failure(f"{folder} holds no readable `{ADAPTER_CONFIG}`", blame="input", hint=hint)
    if options["peft_type"] != "LORA":
        raise _refusal(folder, f"is of the type {options['peft_type']}, not LoRA")
    if (initialization := options.pop("init_lora_weights", True)) not in _PLAIN_INITIALIZATIONS:
        raise _refusal(folder, f"was initialized with `{initialization}`, which changes the base weights")
    for name, value in options.items():
        if name not in _SUPPORTED_OPTIONS and value and value != "none":
            raise _refusal(folder, f"uses PEFT's `{name}`, which trainready does not compute")
    if not (folder / lora.WEIGHTS).is_file():
        raise _refusal(folder, f"has no `{lora.WEIGHTS}`")


def add_empty(model: Any, settings: Settings) -> Any:
    """Gives the model adapters of the same shapes as `settings.from_adapter` has, without their values."""
    folder = _folder(settings)
    with _mismatch_errors(settings):
        config = replace(
            lora.stored_config(folder),
            task_type="CAUSAL_LM",
            lora_dropout=settings.dropout,
            init_lora_weights=True,
            eva_config=None,
        )
        _require_paired_token_rows(model, config, folder)
        return lora.add_adapters(model, settings, stored=config)


def load(model: Any, settings: Settings) -> Any:
    """Returns the PEFT model with the adapter of `settings.from_adapter`, ready to train."""
    adapted = add_empty(model, settings)
    with _mismatch_errors(settings):
        lora.load_adapters(adapted, _folder(settings))
    return adapted


def merge_into(model: Any, settings: Settings) -> Any:
    """Adds the adapter of `settings.from_adapter` to the model's own weights, for full fine-tuning."""
    parts = structure_of(model)
    is_tied = (
        parts.head is None or model.get_output_embeddings().weight is model.get_input_embeddings().weight
    )
    trainable = lora.trained_parameters(model).values()
    adapted = load(model, settings)
    if is_tied and {parts.embedding, parts.head} & set(lora.adapted_names(adapted)):
        raise _refusal(_folder(settings), "adapts a tied embedding or head, which merging has to untie")
    merged = adapted.merge_and_unload()
    for parameter in trainable:  # PEFT has frozen them
        parameter.requires_grad_(True)
    return merged


def _require_paired_token_rows(model: Any, config: LoraConfig, folder: Path) -> None:
    """Refuses trained token rows, unless the embedding and the head have the same ones."""
    tables = config.trainable_token_indices
    if not tables:
        return
    needed = 1 if getattr(model.config, "tie_word_embeddings", False) else 2
    rows = [tuple(tokens) for tokens in tables.values()] if isinstance(tables, dict) else []
    if len(rows) != needed or len(set(rows)) != 1:
        raise _refusal(folder, "has `trainable_token_indices` that do not name the embedding and the head")


def _folder(settings: Settings) -> Path:
    assert settings.from_adapter
    return Path(settings.from_adapter)


def _refusal(folder: Path, problem: str) -> Failure:
    return Failure(f"the adapter in {folder} {problem}", blame="input", hint=MERGE_HINT)


@contextmanager
def _mismatch_errors(settings: Settings) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, Failure) or is_out_of_memory(error):
            raise
        cause = f"the adapter in {settings.from_adapter} does not fit `{settings.model}`: {describe(error)}"
        hint = f"name the model that it was trained on: `--model NAME --from-adapter DIR`; or {MERGE_HINT}"
        raise Failure(cause, blame="input", hint=hint) from error
