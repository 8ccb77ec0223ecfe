"""The parts of a mixture of experts: its router, and the routed experts with their LoRA adapters."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, get_args

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor
from torch.nn import Parameter
from torch.nn.functional import linear

from trainready_kernels import Activation, reference_experts
from trainready_kernels.experts import RANK_STEP, ClampedGlu, ExpertAdapter, ExpertLinear, routed_experts
from trainready_kernels.matmul import has_matrix_units
from trainready_runtime.core.devices import architecture
from trainready_runtime.models import stored_experts
from trainready_runtime.models.blocks.cost import Cost, Sizing
from trainready_runtime.models.blocks.expert_weights import PackedWeights, PlainWeights, Shape, pieces_of
from trainready_runtime.models.blocks.parts import Loader, Part, Unsupported
from trainready_runtime.models.stored_experts import Mxfp4Experts
from trainready_runtime.models.weights import MXFP4_BLOCK
from trainready_runtime.ops.context import Context
from trainready_runtime.ops.matrices import FOUR_BIT_BYTES

# How many 4-bit weights are unpacked at a time. PyTorch's unpacking has large temporaries of its own.
PIECE_WEIGHTS, _REFERENCE_PIECE_WEIGHTS = 2**26, 2**23
_MXFP4_BYTES = 0.5 + 1 / MXFP4_BLOCK
_LARGEST_NF4_BLOCK = 128
_INDEX_BYTES = 40  # of a (token, expert) pair: four int64 indices and two scores


class Router(Part):
    """Chooses each token's `top_k` experts from the `weight` and the optional `bias` of a module.

    The scores are a softmax over the chosen experts, or without `normalize` over all of them.
    """

    def __init__(self, module: Any, top_k: int, *, normalize: bool = True) -> None:
        self.module, self.top_k, self.normalize = module, top_k, normalize

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the chosen experts and their differentiable fp32 scores, each [tokens, top_k]."""
        logits = linear(x, *self.parameters()).float()
        if self.normalize:
            top_logits, chosen = logits.topk(self.top_k)
            return chosen, top_logits.softmax(1)
        scores, chosen = logits.softmax(1).topk(self.top_k)
        return chosen, scores

    def cost(self, sizing: Sizing) -> Cost:
        experts, inputs = self.module.weight.shape
        return Cost(
            weights=experts * inputs,
            weight_bytes=experts * inputs * sizing.itemsize,
            saved_bytes=4 * (self.top_k if self.normalize else experts),
            matmul_flops=2 * experts * inputs,
            recompute_flops=2 * experts * inputs,
        )

    def parameters(self) -> list[Parameter]:
        bias = getattr(self.module, "bias", None)
        return [self.module.weight] if bias is None else [self.module.weight, bias]

    def load(self, loader: Loader) -> None:
        for parameter in self.parameters():
            parameter.data = parameter.data.to(loader.compute.device, loader.compute.dtype, copy=True)

    def device_tensors(self) -> list[Tensor]:
        return [*self.parameters()]


class Experts(Part):
    """transformers' module of routed experts, with the stacked weights `gate_up_proj` and `down_proj`.

    `mxfp4` says that the checkpoint stores them so, and they then stay so.
    """

    def __init__(self, module: Any, top_k: int, activation: str | ClampedGlu, *, mxfp4: bool = False) -> None:
        if not isinstance(activation, ClampedGlu) and activation not in get_args(Activation):
            raise Unsupported(f"we have no kernel for the activation `{activation}`")
        self.module, self.top_k, self.mxfp4 = module, top_k, mxfp4
        self.activation: Any = activation
        self.gate_up, self.down = _Stacked(module, "gate_up_proj"), _Stacked(module, "down_proj")
        self.loaded = False
        self.capturable = True  # whether it runs without waiting for the GPU, which `load` settles

    def __call__(self, x: Tensor, chosen: Tensor, scores: Tensor, context: Context) -> Tensor:
        """Returns the sum of the chosen experts' outputs, weighted by their scores, under autograd."""
        if not self.loaded:
            out: Tensor = self.module(x, chosen, scores.to(x.dtype))
            return out
        gate_up, down = (each.linear(adapters=context.adapters) for each in (self.gate_up, self.down))
        return routed_experts(self.ops, x, chosen, scores, gate_up, down, self.activation)

    def cost(self, sizing: Sizing) -> Cost:
        """Includes saving the input, and the forward pass that gradient checkpointing repeats."""
        experts, hidden, inner = self.down.shape
        weights, rank = 3 * experts * hidden * inner, math.ceil(sizing.rank / RANK_STEP) * RANK_STEP
        adapters = experts * rank * (2 * hidden + 3 * inner)
        flops = 2 * self.top_k * (weights + adapters) // experts

        weight_bytes, unpacked = sizing.itemsize * weights, 0
        if self.mxfp4 or (sizing.four_bit and not sizing.plain_experts):
            weight_bytes = int(weights * (_MXFP4_BYTES if self.mxfp4 else FOUR_BIT_BYTES))
            unpacked = pieces_of(self.gate_up.shape, PIECE_WEIGHTS)[0].stop * 2 * inner * hidden
        return Cost(
            weights=weights,
            weight_bytes=weight_bytes,
            scratch_bytes=weight_bytes,
            temporary_bytes=sizing.itemsize * unpacked + 4 * adapters,  # with the adapters' new gradients
            saved_bytes=sizing.itemsize * (hidden + self.top_k * 2 * (inner + rank)),
            resident_bytes=self.top_k * _INDEX_BYTES,
            working_bytes=sizing.itemsize * (self.top_k * max(hidden + inner, 2 * inner) + hidden),
            matmul_flops=flops,
            recompute_flops=flops,
        )

    def parameters(self) -> Iterable[Parameter]:
        return list(self.module.parameters())

    def lora_targets(self) -> Iterable[Parameter]:
        return [self.gate_up.parameter, self.down.parameter]

    def load(self, loader: Loader) -> None:
        device, dtype = loader.compute.device, loader.compute.dtype
        self.ops = loader.experts
        if not (has_matrix_units(architecture(device)) and dtype.itemsize == 2):
            self.ops = reference_experts.OPS  # BLAS is much faster than a Triton matmul without them
        self.capturable = not self.ops.waits
        for stacked in (self.gate_up, self.down):
            stacked.load(loader, _REFERENCE_PIECE_WEIGHTS if self.ops.waits else PIECE_WEIGHTS)
        self.loaded = True

    def frozen_tensors(self) -> list[Tensor]:
        return [*self.gate_up.weights.tensors, *self.down.weights.tensors]

    def device_tensors(self) -> list[Tensor]:
        biases = [each.bias for each in (self.gate_up, self.down) if each.bias is not None]
        return [*self.frozen_tensors(), *biases]


class _Stacked:
    """One stacked weight of the experts, with its bias and its adapter."""

    def __init__(self, module: Any, name: str) -> None:
        self.name, self.wrapper = name, None
        while isinstance(module, ParamWrapper):  # PEFT nests one for each weight that has an adapter
            if module.parameter_name == name:
                self.wrapper = module
            module = module.base_layer
        self.module, self.transposed = module, getattr(module, "is_transposed", False)
        experts, rows, columns = self.parameter.shape
        self.shape: Shape = (experts, columns, rows) if self.transposed else (experts, rows, columns)
        if rows * columns % _LARGEST_NF4_BLOCK:
            raise Unsupported(
                f"its experts are {rows} by {columns}, which is no whole number of 4-bit blocks"
            )

    @property
    def parameter(self) -> Parameter:
        parameter: Parameter = getattr(self.module, self.name)
        return parameter

    def load(self, loader: Loader, piece_weights: int) -> None:
        """Takes the weight out of the module. The adapter remains PEFT's parameters."""
        stored, pieces = stored_experts.detach(self.module, self.name), pieces_of(self.shape, piece_weights)
        weight = self.parameter.data.mT if self.transposed else self.parameter.data
        self.weights: PlainWeights | PackedWeights
        if isinstance(stored, Mxfp4Experts):
            self.weights = PackedWeights.from_mxfp4(stored, self.shape, pieces, loader)
        else:
            load = PackedWeights.quantize if loader.quantize_experts else PlainWeights.load
            self.weights = load(stored.read if stored else weight.__getitem__, self.shape, pieces, loader)
        self.parameter.data = stored_experts.placeholder(self.parameter.shape, self.parameter.dtype)

        device, bias = loader.compute.device, getattr(self.module, f"{self.name}_bias", None)
        self.bias = None if bias is None else bias.data.to(device, loader.compute.dtype, copy=True)
        for factor in self._factors():
            factor.data = factor.data.to(device, torch.float32)
            factor.grad = torch.zeros_like(factor)

    def linear(self, *, adapters: bool) -> ExpertLinear:
        experts, outputs, inputs = self.shape
        adapter = None
        if self.wrapper and adapters:
            # PEFT stores A as [experts * rank, inputs], but B as [outputs, rank * experts].
            a, b = self._factors()
            a, b = a.view(experts, -1, inputs), b.view(outputs, -1, experts).permute(2, 1, 0)
            adapter = ExpertAdapter(a, b, self.wrapper.scaling["default"])
        return ExpertLinear(self.weights.unpacked, experts, outputs, self.bias, adapter)

    def _factors(self) -> list[Any]:
        if not self.wrapper:
            return []
        return [self.wrapper.lora_A["default"].weight, self.wrapper.lora_B["default"].weight]
