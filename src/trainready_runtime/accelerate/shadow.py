"""A second module tree for the engine to take apart, so that the user's model stays usable.

The frozen weights exist only once. The engine moves them into its own layout, and the user's modules then
point at those tensors. The adapters are copies, so the engine never touches the user's parameters.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor
from torch.nn import Module, ModuleDict, Parameter

from trainready_runtime.models.blocks.experts import Experts
from trainready_runtime.models.blocks.parts import Part
from trainready_runtime.models.blocks.projection import Projection

ENGINE_ADAPTER = "default"  # the only name that the engine knows


class Shadow:
    """`model` mirrors a PEFT model, with a copy of one of its adapters."""

    def __init__(self, model: Any, adapter: str) -> None:
        self._adapter = adapter
        self.originals: dict[Module, Any] = {}  # the user's module for each of ours
        self._frozen: dict[Parameter, Parameter] = {}  # keeps tied weights tied
        self.model = self._mirror(model)
        self._frozen.clear()  # or it would keep the weights' old memory alive

    def share(self, parts: Iterable[Part], modules: Iterable[Module]) -> None:
        """Points the user's frozen weights at the engine's, which frees their old memory."""
        for module in modules:
            for name, parameter in module.named_parameters(recurse=False):
                if module in self.originals and parameter.is_contiguous():  # which a placeholder is not
                    self._point(module, name, parameter.data)
        for part in parts:
            for module, name, weight in _moved_weights(part):
                self._point(module, name, weight)

    def _point(self, module: Module, name: str, weight: Tensor) -> None:
        parameter = getattr(self.originals[module], name)
        if (weight.shape, weight.dtype, weight.device) == (
            parameter.shape,
            parameter.dtype,
            parameter.device,
        ):
            parameter.data = weight

    def _mirror(self, module: Any) -> Any:
        if isinstance(module, LoraLayer) and self._adapter not in module.lora_A:
            return self._mirror(module.base_layer)
        mirror = copy.copy(module)
        mirror.__dict__ = {
            name: type(value)() if "hooks" in name and isinstance(value, dict) else value
            for name, value in vars(module).items()
            if name != "forward"  # a patched `forward` is bound to the user's module
        }
        mirror._buffers = dict(module._buffers)
        mirror._parameters = {name: self._alias(each) for name, each in module._parameters.items()}
        if isinstance(module, LoraLayer):
            self._copy_adapter(module, mirror)
        else:
            mirror._modules = {
                name: None if each is None else self._mirror(each) for name, each in module._modules.items()
            }
        self.originals[mirror] = module
        return mirror

    def _alias(self, parameter: Parameter | None) -> Parameter | None:
        """Returns a new frozen parameter with the same memory."""
        if parameter is None:
            return None
        if parameter not in self._frozen:
            alias = self._frozen[parameter] = Parameter(parameter.data, requires_grad=False)
            vars(alias)["quant_state"] = getattr(parameter, "quant_state", None)
        return self._frozen[parameter]

    def _copy_adapter(self, layer: Any, mirror: Any) -> None:
        mirror._modules = {"base_layer": self._mirror(layer.base_layer)}
        for name in "lora_A", "lora_B":
            factor = Module()
            weight = getattr(layer, name)[self._adapter].weight
            factor.weight = Parameter(weight.detach().to(torch.float32, copy=True))
            mirror._modules[name] = ModuleDict({ENGINE_ADAPTER: factor})
        mirror.r = {ENGINE_ADAPTER: layer.r[self._adapter]}
        mirror.scaling = {ENGINE_ADAPTER: layer.scaling[self._adapter]}


def _moved_weights(part: Part) -> Iterator[tuple[Module, str, Tensor]]:
    """Yields the weights that a loaded part took out of its modules, in the shape that they had there."""
    if isinstance(part, Experts):
        for stacked in part.gate_up, part.down:
            (weight,) = stacked.weights.tensors
            yield stacked.module, stacked.name, weight.mT if stacked.transposed else weight
    elif views := part.checkpoint_views():
        for layer, weight in views:
            yield layer, "weight", weight
    elif isinstance(part, Projection):  # some are in 4 bits, and their fp32 scales follow their values
        tensors = iter(part.frozen_tensors())
        for layer in part.layers:
            weight = next(tensors)
            if weight.dtype == torch.uint8:
                next(tensors)
            yield layer, "weight", weight


def unshare(model: Module) -> None:
    """Gives each weight that is a slice of the engine's matrices its own contiguous memory again."""
    for parameter in model.parameters():
        if not parameter.is_contiguous() or parameter.untyped_storage().nbytes() > parameter.nbytes:
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
