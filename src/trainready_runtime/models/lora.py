"""Adds, saves and loads LoRA adapters, in PEFT's format."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from peft.tuners.lora import LoraLayer, ParamWrapper
from safetensors import torch as safetensors
from torch import Tensor
from torch.nn import Parameter
from transformers.pytorch_utils import Conv1D

from trainready_runtime.core.devices import one_cpu_thread
from trainready_runtime.core.settings import Settings
from trainready_runtime.models import added_tokens, targets, untrained_tokens
from trainready_runtime.models.structure import Structure, is_within, structure_of

WEIGHTS = "adapter_model.safetensors"


def add_adapters(
    model: Any, settings: Settings, token_rows: Sequence[int] = (), *, stored: LoraConfig | None = None
) -> Any:
    """Freezes the model and gives the targets fp32 adapters. A checkpoint's `stored` configuration wins.

    The rows of `token_rows` in the embedding and the head train too. Both grow if they lack such a row.
    """
    config = stored or _new_config(model, settings, token_rows)
    added_tokens.grow(model, rows_needed(config))
    config.base_model_name_or_path = None  # or PEFT warns that the Hub name became its folder in the cache
    torch.manual_seed(settings.seed)
    with one_cpu_thread():
        adapted = get_peft_model(model, config)
    if token_rows and not stored:
        _fill_blank_rows(adapted.get_input_embeddings().token_adapter)
    return adapted


def _new_config(model: Any, settings: Settings, token_rows: Sequence[int]) -> LoraConfig:
    parts = structure_of(model)
    chosen = targets.choose_targets(model, parts, settings.targets)
    if settings.dropout:
        targets.refuse_dropout_on_experts(parts, chosen)
    if settings.train_vision:
        chosen |= targets.vision_targets(model, parts, dropout=bool(settings.dropout))
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.rank,
        lora_alpha=_int_if_whole(settings.alpha or 2 * settings.rank),
        lora_dropout=settings.dropout,
        use_rslora=settings.rslora,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in parts.linears.values()),
        trainable_token_indices=_token_tables(model, parts, list(token_rows)) if token_rows else None,
        **targets.peft_options(model, parts, chosen),
    )


def _int_if_whole(number: float) -> Any:
    """Turns 32.0 into 32, since other tools reject an alpha that is a float."""
    return int(number) if number == int(number) else number


def _token_tables(model: Any, parts: Structure, tokens: list[int]) -> dict[str, list[int]]:
    """Returns PEFT's `trainable_token_indices`. PEFT handles a tied head by itself."""
    if parts.head is None or getattr(model.config, "tie_word_embeddings", False):
        return {parts.embedding: tokens}
    return {parts.embedding: tokens, parts.head: tokens}


@torch.no_grad()
def _fill_blank_rows(layer: Any) -> None:
    """Starts zero rows at the mean row, since the first norm would magnify their gradients enormously."""
    rows, table = layer.trainable_tokens_delta["default"], layer.base_layer.weight
    rows[untrained_tokens.is_blank(rows, table)] = untrained_tokens.sample(table).mean(0).to(rows)


def stored_config(folder: Path) -> LoraConfig:
    """Reads the configuration of a checkpoint's adapter, set up for further training."""
    values = LoraConfig.from_json_file(str(folder / "adapter_config.json"))
    changes = {"inference_mode": False, "base_model_name_or_path": None}  # or PEFT warns of a new name
    config: LoraConfig = LoraConfig.from_peft_type(**values | changes)
    return config


def token_rows_of(config: Any) -> tuple[int, ...]:
    """Returns the tokens whose embedding rows an adapter of ours trains."""
    tables = config and config.trainable_token_indices
    return tuple(next(iter(tables.values()))) if tables else ()


def rows_needed(config: Any) -> int:
    """Returns the smallest vocabulary that has all the token rows of anyone's adapter."""
    indices = getattr(config, "trainable_token_indices", None) or []
    tables = indices.values() if isinstance(indices, dict) else [indices]
    return int(max((token + 1 for tokens in tables for token in tokens), default=0))


def trained_parameters(model: torch.nn.Module) -> dict[str, Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def adapted_names(model: Any) -> list[str]:
    """Returns the full names that the adapted layers and expert weights had before they got adapters."""
    names = []
    for name, module in model.get_base_model().named_modules():
        if isinstance(module, LoraLayer):
            words = [word for word in name.split(".") if word != "base_layer"]
            if isinstance(module, ParamWrapper):
                words.append(module.parameter_name)
            names.append(".".join(words))
    return names


def adapted_modules(model: Any, towers: Sequence[str] = ()) -> list[str]:
    """Returns what has an adapter, by its name within a layer, such as `self_attn.q_proj`.

    It leaves out the adapters in `towers`.
    """
    names = []
    for name in adapted_names(model):
        if is_within(name, towers):
            continue
        words = name.removesuffix(".weight").split(".")
        numbered = [index for index, word in enumerate(words) if word.isdigit()]
        within_layer = words[numbered[0] + 1 :] if numbered else words[-1:]
        names.append(".".join(word for word in within_layer if not word.isdigit()))
    return [name for name in dict.fromkeys(names) if name]


def adapted_expert_parameters(model: Any) -> int:
    """Counts the weights that PEFT copies in each forward pass, to add their adapters to them."""
    wrappers: list[Any] = [module for module in model.modules() if isinstance(module, ParamWrapper)]
    return sum(wrapper.get_param().numel() for wrapper in wrappers if wrapper.get_param().ndim == 3)


def save_adapters(
    model: Any, values: Mapping[str, Tensor], folder: Path, base: str, revision: str | None
) -> None:
    config = model.peft_config["default"]
    config = replace(config, base_model_name_or_path=base, revision=revision, inference_mode=True)
    config.save_pretrained(folder)
    # Without `save_embedding_layers`, PEFT asks the Hub whether the embeddings were resized.
    tensors = get_peft_model_state_dict(model, dict(values), save_embedding_layers=False)
    safetensors.save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})


def load_adapters(model: Any, folder: Path) -> None:
    stored = safetensors.load_file(folder / WEIGHTS)
    wanted = get_peft_model_state_dict(model, trained_parameters(model), save_embedding_layers=False)
    if unexpected := stored.keys() - wanted.keys():
        raise ValueError(f"the model has no place for `{min(unexpected)}`")
    if missing := wanted.keys() - stored.keys():  # PEFT would silently keep their initial values
        raise ValueError(f"it lacks `{min(missing)}`")
    set_peft_model_state_dict(model, stored)
