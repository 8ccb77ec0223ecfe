"""Gradient checkpointing and offloading for decoder layers whose insides we do not know.

The model's own forward pass keeps running, with its masks and whatever else it hands its layers. Only each
layer's `forward` is wrapped.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from trainready_runtime.backends.memory import STREAMED_LAYERS, MemoryPlan
from trainready_runtime.backends.offload import CopyStreams, OffloadedTensors
from trainready_runtime.models.structure import unshared_parameters


class WeightUsedOutsideItsLayer(Exception):
    """The model reads a layer's weight at a time when that weight may be offloaded."""


class OpaqueLayers:
    """Applies a memory plan to a model's layers.

    A caller may pass a layer `run_instead=function`, which is then run in place of the layer's own code.
    """

    def __init__(self, model: Module, layers: Sequence[Module], device: torch.device) -> None:
        self.model, self.layers, self.device, self.plan = model, layers, device, MemoryPlan()
        self.streams = CopyStreams(device)
        self.offloaded: dict[int, OffloadedTensors] = {}  # weights, by layer
        self._running: int | None = None
        for index, layer in enumerate(layers):
            layer.forward = partial(self._forward, index, layer.forward)

    def arrange(self, plan: MemoryPlan) -> None:
        """With layers to offload, the model may come on the CPU: it is moved a layer at a time."""
        self.plan = plan
        for index in self.offloaded.keys() - plan.offloaded_layers:
            self.offloaded.pop(index).restore()
        if not plan.offloaded_layers:
            return
        self._move_all_but_layers(self.model)
        for index, own in enumerate(unshared_parameters(self.model, self.layers)):
            if index not in self.offloaded:
                self.layers[index].to(self.device)
                if index in plan.offloaded_layers:
                    self.offloaded[index] = self._offloadable(
                        [each for each in own if not each.requires_grad]
                    )
            if index in self.offloaded:
                self.offloaded[index].release()

    @contextmanager
    def guarding_weights(self) -> Iterator[None]:
        """Raises `WeightUsedOutsideItsLayer` before any operation that could read offloaded memory."""
        parameters = unshared_parameters(self.model, self.layers)
        owners = {id(each): index for index, own in enumerate(parameters) for each in own}
        with _Guard(lambda tensor: owners.get(id(tensor), self._running) != self._running):
            yield

    def _forward(
        self, index: int, own: Callable[..., Any], *args: Any, run_instead: Any = None, **kwargs: Any
    ) -> Any:
        function, training = run_instead or own, torch.is_grad_enabled()
        self._bring_weights(index, direction=1)
        self._running = index
        if training and self.plan.checkpointed_blocks:
            offloads = self.plan.activation_budget is not None and args
            with self._offloading(args[0]) if offloads else nullcontext():
                result = checkpoint(partial(function, **kwargs), *args, use_reentrant=False)
        else:
            result = function(*args, **kwargs)
        self._running = None

        hidden = result if isinstance(result, Tensor) else result[0]
        if self.offloaded and hidden.requires_grad:
            # Autograd runs later nodes first, so when this hook fires all later layers have finished.
            hidden.register_hook(lambda _: self._bring_weights(index, direction=-1))
        return result

    def _bring_weights(self, index: int, direction: int) -> None:
        """Has this layer's weights in VRAM, and the next offloaded ones on their way. Frees all others."""
        if not self.offloaded:
            return
        ahead = range(index, len(self.layers) if direction > 0 else -1, direction)
        wanted = [each for each in ahead if each in self.offloaded][:STREAMED_LAYERS]
        for each in self.offloaded.keys() - wanted:
            self.offloaded[each].release()
        for each in wanted:
            self.offloaded[each].fetch()
        if index in self.offloaded:
            self.offloaded[index].wait()

    def _offloading(self, hidden: Tensor) -> torch.autograd.graph.saved_tensors_hooks:
        """Returns hooks that move a checkpoint's saved input to the host."""
        address = hidden.data_ptr()  # the hooks outlive the call, and must not keep the tensor alive

        def pack(tensor: Tensor) -> tuple[Tensor, OffloadedTensors | None]:
            if tensor.data_ptr() != address:
                return tensor.detach(), None
            copy = tensor.detach().clone()  # the model may still read the original
            offloaded = OffloadedTensors([copy], self.streams)
            offloaded.release()
            return copy, offloaded

        def unpack(packed: tuple[Tensor, OffloadedTensors | None]) -> Tensor:
            tensor, offloaded = packed
            if offloaded:
                offloaded.restore()
            return tensor

        return torch.autograd.graph.saved_tensors_hooks(pack, unpack)

    def _offloadable(self, weights: list[Any]) -> OffloadedTensors:
        for weight in weights:
            weight.data = weight.data.clone()  # into a storage of its own, which can be resized
        return OffloadedTensors(weights, self.streams)

    def _move_all_but_layers(self, module: Module) -> None:
        if module in self.layers:
            return
        if not any(each in self.layers for each in module.modules()):
            module.to(self.device)
            return
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            tensor.data = tensor.data.to(self.device)
        for child in module.children():
            self._move_all_but_layers(child)


class _Guard(TorchFunctionMode):
    def __init__(self, is_forbidden: Callable[[Any], bool]) -> None:
        super().__init__()
        self.is_forbidden = is_forbidden

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attribute = getattr(func, "__name__", None) == "__get__"
        if not is_attribute and any(map(self.is_forbidden, tree_leaves((args, kwargs)))):
            raise WeightUsedOutsideItsLayer
        result = func(*args, **(kwargs or {}))
        # `.dtype` is harmless, but `.T` and `.data` give views that would go unnoticed.
        if is_attribute and isinstance(result, Tensor) and self.is_forbidden(args[0]):
            raise WeightUsedOutsideItsLayer
        return result
