"""The vision tower and the projector of any model. They run as transformers' own modules."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from peft.tuners.lora import LoraLayer
from torch.nn import Module, Parameter
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from trainready_runtime.core.devices import Compute
from trainready_runtime.models.structure import structure_of


class VisionTowers:
    """The modules that only images pass through. The model may have adapters."""

    def __init__(self, model: Any) -> None:
        self.towers: list[Module] = [model.get_submodule(name) for name in structure_of(model).vision_towers]
        self.are_trained = any(parameter.requires_grad for parameter in self.parameters())

    def parameters(self) -> list[Parameter]:
        return [parameter for tower in self.towers for parameter in tower.parameters()]

    def modules(self) -> list[Module]:
        return [module for tower in self.towers for module in tower.modules()]

    def layers(self) -> list[Module]:
        return [module for module in self.modules() if isinstance(module, GradientCheckpointingLayer)]

    def load(self, compute: Compute) -> None:
        """Moves them to the device. Adapters and buffers, such as RoPE's frequencies, keep their dtype."""
        for parameter in self.parameters():
            is_quantized = hasattr(parameter, "quant_state") or not parameter.is_floating_point()
            if not parameter.requires_grad and not is_quantized:
                parameter.data = parameter.data.to(compute.device, compute.dtype)
        for tower in self.towers:
            tower.to(compute.device)

    def prepare(self) -> None:
        """Readies them for a run. Trained ones are checkpointed, as they see many patches for each token."""
        self.turn_dropout_off()
        if self.are_trained:
            for layer in self.layers():
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

    def turn_dropout_off(self) -> None:
        """Stops their own dropout and their batch norms' updates. The adapters' dropout stays on."""
        for tower in self.towers:
            tower.eval()
        for layer in self._adapted_layers():
            layer.lora_dropout.train()

    @contextmanager
    def without_adapters(self) -> Iterator[None]:
        layers = self._adapted_layers() if self.are_trained else []
        for layer in layers:
            layer.enable_adapters(False)
        try:
            yield
        finally:
            for layer in layers:
                layer.enable_adapters(True)

    def _adapted_layers(self) -> list[Any]:
        return [module for module in self.modules() if isinstance(module, LoraLayer)]
