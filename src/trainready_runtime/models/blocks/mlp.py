"""The gated MLP's mixer, `activation(gate) * up`."""

from __future__ import annotations

from typing import cast, get_args

from torch import Tensor

from trainready_kernels import Activation
from trainready_kernels.adapters import Adapters
from trainready_runtime.models.blocks.cost import Cost, Sizing
from trainready_runtime.models.blocks.mixer import Mixer, MixerState
from trainready_runtime.models.blocks.parts import Unsupported
from trainready_runtime.models.blocks.projection import Projection
from trainready_runtime.ops.context import CHUNK_TOKENS, Context
from trainready_runtime.ops.matrices import rank_padding

_SMALL_WEIGHTS = 2**26  # of gate and up together


class GatedMlp(Mixer):
    """`in_proj` gives gate and then up, from two linear layers or from one fused layer."""

    chunked_by = "tokens"

    def __init__(self, in_proj: Projection, out_proj: Projection, activation: str) -> None:
        if activation not in get_args(Activation):
            raise Unsupported(f"we have no kernel for the activation `{activation}`")
        super().__init__(in_proj, out_proj)
        self.activation = cast(Activation, activation)
        self.dims = [out_proj.inputs, out_proj.inputs]
        # Large temporaries fragment VRAM. Only a small MLP, which is done before the host has queued the
        # next chunk, gains from them.
        is_small = in_proj.inputs * in_proj.outputs < _SMALL_WEIGHTS
        self.longest_chunk = 2 * CHUNK_TOKENS if is_small else CHUNK_TOKENS

    def cost(self, sizing: Sizing) -> Cost:
        padding = rank_padding(len(self.in_proj.modules) * sizing.rank)
        return Cost(
            saved_bytes=sizing.itemsize * (self.in_proj.outputs + padding),
            working_bytes=sizing.itemsize * (self.out_proj.inputs + self.out_proj.outputs),
        )

    def mix(self, context: Context, *projected: Tensor) -> Tensor:
        gate, up = projected
        return context.operations.swiglu(gate, up, self.activation)

    def new_projected(self, x: Tensor) -> Tensor:
        """Allocates gate and up with padding, so that backward can overwrite them with their gradient."""
        return x.new_empty(len(x), self.in_proj.outputs + self.in_proj.padding)

    def start(self, xa: Tensor, projected: Tensor, context: Context, *, record: bool) -> MixerState:
        return MixerState(xa, [projected])

    def finish(self, state: MixerState, context: Context, adapters: Adapters, x: Tensor) -> Tensor:
        return context.lora_ops.glu_lora_down(state.tensors[0], self.activation, adapters, x)

    def backward(
        self,
        state: MixerState,
        context: Context,
        grad: Tensor,
        in_adapters: Adapters,
        out_adapters: Adapters,
        grad_out: Tensor,
    ) -> Tensor:
        gate_up = state.tensors[0]
        context.lora_ops.glu_lora_backward(
            gate_up, self.activation, grad, in_adapters, state.xa, out_adapters, grad_out
        )
        return gate_up
