"""Builds tiny random models from the families' configurations, for the check at start-up and for tests."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from transformers import AutoConfig

from trainready_runtime.models.loading import auto_class, turn_dropout_off


def tiny_config(model_type: str, values: Mapping[str, Any], text_changes: Mapping[str, Any]) -> Any:
    """Makes a configuration from one of a family's `tiny` entries, with changes to its text model."""
    own = copy.deepcopy(dict(values))
    own.get("text_config", own).update(text_changes)
    config = AutoConfig.for_model(model_type, **own)
    turn_dropout_off(config.get_text_config())
    return config


def build(config: Any) -> Any:
    """Builds the model in fp32, with transformers' plainest attention."""
    return auto_class(config).from_config(config, attn_implementation="eager", dtype=torch.float32)


def randomize(model: Any) -> None:
    """Gives every parameter values that are large enough for a wrong formula to show."""
    for name, parameter in model.named_parameters():
        mean = parameter.mean().item() if "norm" in name else 0.0  # a norm starts as ones, or as zeros
        torch.nn.init.normal_(parameter, mean=mean, std=0.15)
