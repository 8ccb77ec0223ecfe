"""The mixer of Gated DeltaNet, a linear attention that remembers earlier tokens in one matrix a head."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from trainready_kernels.adapters import Adapters
from trainready_kernels.delta_net import DeltaHeads, Packing
from trainready_kernels.delta_net.layer import DeltaNetLayer
from trainready_kernels.delta_net.reference import SEGMENT
from trainready_runtime.models.blocks.cost import Cost, Sizing
from trainready_runtime.models.blocks.mixer import Mixer, MixerState
from trainready_runtime.models.blocks.parts import Norm, Weight
from trainready_runtime.models.blocks.projection import Projection
from trainready_runtime.ops.cache import Cache
from trainready_runtime.ops.context import Context
from trainready_runtime.ops.matrices import rank_padding

_SMALLEST_CHUNK = 32  # the kernels' backward pass holds two states for each chunk of this many tokens
# The kernels are bound by memory. Moving a byte takes about as long as this many FLOPs of a large matmul.
_FLOPS_PER_BYTE = 250


@dataclass(frozen=True)
class DeltaShape:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution


class GatedDeltaNet(Mixer):
    """`in_proj` gives q, k and v, then the norm's gate, then the gates b and a for each value head.

    Only that output is saved. The backward pass runs the convolution and the rule again.
    """

    chunked_by = "examples"

    def __init__(
        self,
        in_proj: Projection,
        out_proj: Projection,
        shape: DeltaShape,
        *,
        conv: Weight,  # [channels, 1, taps]
        log_decay_rate: Weight,
        decay_bias: Weight,
        norm: Norm,
    ) -> None:
        super().__init__(in_proj, out_proj)
        self.shape, self.conv, self.norm = shape, conv, norm
        self.log_decay_rate, self.decay_bias = log_decay_rate, decay_bias
        self.parts = [conv, log_decay_rate, decay_bias, norm]
        self._loaded: DeltaNetLayer | None = None

    def cost(self, sizing: Sizing) -> Cost:
        shape, itemsize = self.shape, sizing.itemsize
        values = shape.value_heads * shape.value_dim
        channels = 2 * shape.key_heads * shape.key_dim + values
        state = values * shape.key_dim
        # Each example starts a chunk of its own. Take them to be half as long as the longest.
        examples_per_token = 2 / max(sizing.longest, 1)
        if sizing.triton:  # the rule's updates, and each chunk's states and triangular matrices
            chunk = 2 * state + 3 * shape.value_heads * _SMALLEST_CHUNK**2
            rule_bytes = itemsize * (values + chunk * (1 / _SMALLEST_CHUNK + examples_per_token))
        else:  # one fp32 state for each segment
            rule_bytes = 4 * state * (1 / SEGMENT + examples_per_token)
        padding = rank_padding(len(self.in_proj.modules) * sizing.rank)
        return Cost(
            saved_bytes=itemsize * (self.in_proj.outputs + padding),
            # The convolution's output, the rule's output, and the incoming gradient.
            working_bytes=itemsize * (channels + 2 * values) + int(rule_bytes),
            mixer_flops=_FLOPS_PER_BYTE * itemsize * (4 * channels + 6 * values),
            cache_bytes=4 * state + itemsize * (shape.taps - 1) * channels,
        )

    def mix(self, context: Context, *projected: Tensor) -> Tensor:
        return self._layer(context).differentiable(
            torch.cat(projected, 1), context.positions, _packing(context)
        )

    def new_projected(self, x: Tensor) -> Tensor:
        """Allocates the output of `in_proj` with padding, so that backward can put its gradient there."""
        return x.new_empty(len(x), self.in_proj.outputs + self.in_proj.padding)

    def start(self, xa: Tensor, projected: Tensor, context: Context, *, record: bool) -> MixerState:
        return MixerState(xa, [projected])

    def finish(self, state: MixerState, context: Context, adapters: Adapters, x: Tensor) -> Tensor:
        layer, projected, out = self._layer(context), state.tensors[0], adapters.inputs(x)
        if context.cache and not context.batch:
            self._decode(layer, projected, context.cache, out)
        else:
            qkv = layer.convolve(layer.split(projected)[0], context.positions)
            if context.cache:
                self._prefill(layer, qkv, projected, _packing(context), context.cache, out)
            else:
                layer.recur(qkv, projected, _packing(context), out)
        return context.lora_ops.lora_down(adapters, x)

    def backward(
        self,
        state: MixerState,
        context: Context,
        grad: Tensor,
        in_adapters: Adapters,
        out_adapters: Adapters,
        grad_out: Tensor,
    ) -> Tensor:
        projected = state.tensors[0]
        self._layer(context).backward(projected, context.positions, _packing(context), grad)
        context.lora_ops.lora_down_backward(out_adapters, grad_out, grad)
        context.lora_ops.lora_up_backward(in_adapters, projected, state.xa)
        return projected

    def _layer(self, context: Context) -> DeltaNetLayer:
        """Puts the small weights in the form that the kernels take: once, if the engine has frozen them."""
        if self._loaded:
            return self._loaded
        shape, rate = self.shape, self.log_decay_rate.tensor.float().exp()
        heads = DeltaHeads(
            shape.key_heads, shape.key_dim, shape.value_dim, rate, self.decay_bias.tensor.float()
        )
        conv_weight = self.conv.tensor[:, 0].T.contiguous()
        layer = DeltaNetLayer(
            context.operations.delta_net, heads, conv_weight, self.norm.weight, self.norm.eps
        )
        if self.in_proj.loaded:
            self._loaded = layer
        return layer

    def _cached(self, cache: Cache, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each row's last inputs of the convolution, and its states."""
        shape = self.shape
        history = cache.state((self, "history"), (shape.taps - 1, x.shape[1]), x.dtype)
        states = cache.state(
            (self, "states"), (shape.value_heads, shape.key_dim, shape.value_dim), torch.float32
        )
        return history, states

    def _prefill(
        self,
        layer: DeltaNetLayer,
        qkv: Tensor,
        projected: Tensor,
        packing: Packing,
        cache: Cache,
        out: Tensor,
    ) -> None:
        """Reads prompts, and leaves their last inputs and states with the rows that continue them."""
        assert cache.prefill
        x, rows, examples = layer.split(projected)[0], cache.prefill.rows, cache.prefill.examples
        history, states = self._cached(cache, x)
        last_states = states.new_zeros(len(packing.lengths), *states.shape[1:])
        layer.recur(qkv, projected, packing, out, last_states)
        states[rows] = last_states[examples]

        starts, ends = packing.boundaries[examples, None], packing.boundaries[examples + 1, None]
        last_tokens = ends + torch.arange(1 - self.shape.taps, 0, device=x.device)
        history[rows] = x[last_tokens.clamp(min=0)] * (last_tokens >= starts)[:, :, None]

    def _decode(self, layer: DeltaNetLayer, projected: Tensor, cache: Cache, out: Tensor) -> None:
        """Takes one token for each row. The convolution sees each row's last inputs as a short example."""
        x, taps = layer.split(projected)[0], self.shape.taps
        history, states = self._cached(cache, x)
        windows = torch.cat([history, x[:, None]], 1)
        history.copy_(windows[:, 1:])
        positions = torch.arange(taps, device=x.device).repeat(len(x))
        qkv = layer.convolve(windows.flatten(0, 1), positions)[taps - 1 :: taps]
        boundaries = torch.arange(len(x) + 1, dtype=torch.int32, device=x.device)
        layer.recur(qkv, projected, Packing([1] * len(x), boundaries), out, states)


def _packing(context: Context) -> Packing:
    assert context.batch
    return Packing(context.batch.lengths, context.batch.boundaries)
