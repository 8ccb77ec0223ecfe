"""Causal attention within each example of a packed batch. q, k and v are [tokens, heads, head_dim]."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from trainready_runtime.ops.batches import Batch
from trainready_runtime.ops.kept_output import KeptOutput, kept_or_computed
from trainready_runtime.ops.slice_softmax import SliceSoftmax
from trainready_runtime.ops.sliced_attention import sliced_attention

MAX_FUSED_DIM = 256  # for larger heads, PyTorch's fused attention is missing, or far slower than slices
# The banded backward pass takes this many tokens times KV heads at once. Fewer leave a large GPU partly idle.
BANDED_TOKENS = 16384

Method = Literal["packed", "by example", "sliced"]


class HeadShape(NamedTuple):
    query_heads: int
    kv_heads: int
    dim: int


@dataclass(frozen=True)
class Heads:
    """How one layer attends."""

    layer: int  # keys the KV cache, so layers that share keys and values give the same number
    scale: float
    window: int | None = None  # how many tokens a token sees, itself included
    softcap: float | None = None

    def window_within(self, length: int) -> int | None:
        """Returns the window, if it hides anything in an example of this length."""
        return self.window if self.window and self.window < length else None


@dataclass(frozen=True)
class AttentionKernels:
    """Computes attention with the best of the kernels that its fields allow."""

    fused: bool = True  # PyTorch's scaled_dot_product_attention
    longest_fused: int | None = None  # a limit for devices on which that may keep all scores
    packed: bool = False  # FlashAttention over all examples of a batch at once
    packed_windows: bool = False  # the same, with a sliding window
    packed_sinks: bool = False  # the same, with sinks, for which we call its backward kernel ourselves
    banded_window: int | None = None  # with this window, its backward pass is our banded one
    slice_softmax: type[SliceSoftmax] = SliceSoftmax  # what lies between the matmuls of slices
    cudnn_length: int | None = None  # cuDNN compiles for each length, so it serves only the commonest

    def method(self, heads: Heads, head_dim: int, longest: int, *, sinks: bool) -> Method:
        """Chooses how to attend in a batch whose longest example has `longest` tokens."""
        if not self.fused or heads.softcap or head_dim > MAX_FUSED_DIM:
            return "sliced"
        window = heads.window_within(longest)
        if self.packed and (self.packed_windows or not window) and (self.packed_sinks or not sinks):
            return "packed"
        if window or sinks or longest > (self.longest_fused or longest):
            return "sliced"
        return "by example"

    def is_banded(self, heads: Heads, longest: int) -> bool:
        """Whether the method "packed" takes the banded backward pass for such a batch."""
        return self.banded_window is not None and heads.window_within(longest) == self.banded_window

    def can_keep_output(self, heads: Heads, head_dim: int, longest: int, *, sinks: bool) -> bool:
        """Whether such a batch fills a `KeptOutput`. PyTorch's attention and cuDNN cannot."""
        method = self.method(heads, head_dim, longest, sinks=sinks)
        uses_cudnn = bool(self.cudnn_length) and not sinks and not heads.window_within(longest)
        return method == "sliced" or (method == "packed" and self.packed_sinks and not uses_cudnn)

    def __call__(
        self,
        batch: Batch,
        heads: Heads,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None = None,
        *,
        kept: KeptOutput | None = None,
    ) -> Tensor:
        longest = max(batch.lengths)
        method = self.method(heads, q.shape[2], longest, sinks=sinks is not None)
        if method == "sliced":
            return sliced_attention(batch, heads, q, k, v, sinks, softmax=self.slice_softmax, kept=kept)
        keeps = kept is not None and self.can_keep_output(heads, q.shape[2], longest, sinks=False)
        banded = self.is_banded(heads, longest)
        if sinks is not None or keeps or banded:
            out: Tensor = _Packed.apply(q, k, v, sinks, batch, heads, kept, banded)  # type: ignore[no-untyped-call]
            return out
        stackable = min(batch.lengths) == longest and not heads.window_within(longest)
        if stackable and longest == self.cudnn_length:
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                return _stacked(q, k, v, longest, heads.scale, gqa=True)
        if method == "packed":
            return _packed(q, k, v, batch, heads)[0]
        # On a GPU without FlashAttention, no fused kernel supports grouped-query attention.
        gqa = q.device.type == "cpu"
        if stackable:
            return _stacked(q, k, v, longest, heads.scale, gqa=gqa)
        examples = zip(*(torch.split(x, list(batch.lengths)) for x in (q, k, v)), strict=True)
        return torch.cat([_stacked(q, k, v, len(q), heads.scale, gqa=gqa) for q, k, v in examples])


@dataclass(frozen=True)
class Attention:
    """Computes attention with the kernels that `attention_autotune` chose for each shape of heads."""

    default: AttentionKernels = AttentionKernels()
    tuned: Mapping[HeadShape, AttentionKernels] = field(default_factory=dict)

    @property
    def packed(self) -> bool:
        """Whether some shape has a kernel that takes a whole packed batch."""
        return any(kernels.packed for kernels in self.tuned.values())

    @property
    def uses_cudnn(self) -> bool:
        return any(kernels.cudnn_length for kernels in self.tuned.values())

    def kernels(self, shape: HeadShape) -> AttentionKernels:
        return self.tuned.get(shape, self.default)

    def __call__(
        self,
        batch: Batch,
        heads: Heads,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None = None,
        *,
        kept: KeptOutput | None = None,
    ) -> Tensor:
        """`sinks` has a score for each query head, which joins every softmax but has no value."""
        kernels = self.kernels(HeadShape(q.shape[1], k.shape[1], q.shape[2]))
        return kernels(batch, heads, q, k, v, sinks, kept=kept)


def _stacked(q: Tensor, k: Tensor, v: Tensor, length: int, scale: float, *, gqa: bool) -> Tensor:
    """Attends within examples that all have one length. Without `gqa`, it repeats the KV heads."""
    if not gqa:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    q, k, v = (x.view(-1, length, *x.shape[1:]).transpose(1, 2) for x in (q, k, v))
    out = scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=gqa)
    return out.transpose(1, 2).flatten(0, 1)


def _packed(q: Tensor, k: Tensor, v: Tensor, batch: Batch, heads: Heads) -> tuple[Tensor, ...]:
    """Returns the output, the scores' log-sum-exp, and two tensors of dropout's state.

    This is the kernel behind `torch.nn.attention.varlen`, a module that older releases lack.
    """
    results: tuple[Tensor, ...] = torch.ops.aten._flash_attention_forward(
        q, k, v, *_causal_examples(batch), False, **_flash_options(batch, heads)
    )
    return results[:4]


def _causal_examples(batch: Batch) -> tuple[Any, ...]:
    """Returns FlashAttention's boundaries and longest lengths of queries and keys, dropout, and causality."""
    longest = max(batch.lengths)
    return batch.boundaries, batch.boundaries, longest, longest, 0.0, True


def _flash_options(batch: Batch, heads: Heads) -> dict[str, Any]:
    window = heads.window_within(max(batch.lengths))
    sides = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    return {"scale": heads.scale, **sides}


def _packed_with_sinks(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, batch: Batch, heads: Heads
) -> list[Tensor]:
    """Like `_packed`, with sinks, of which FlashAttention knows nothing.

    A sink only enlarges the softmax's denominator. So the output is scaled down afterwards, and the backward
    kernel, which derives the probabilities from the log-sum-exp, is given the enlarged one.
    """
    out, log_sum, *dropout_state = _packed(q, k, v, batch, heads)
    if sinks is None:
        return [out, log_sum, *dropout_state]
    if log_sum.shape != (q.shape[1], len(q)):
        raise RuntimeError("this FlashAttention returns its log-sum-exp in another layout")
    with_sinks = torch.logaddexp(log_sum, sinks.float()[:, None])
    out *= (log_sum - with_sinks).exp_().T[..., None]
    return [out, with_sinks, *dropout_state]


class _Packed(torch.autograd.Function):
    """FlashAttention with sinks, a `KeptOutput` or the banded backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        batch: Batch,
        heads: Heads,
        kept: KeptOutput | None,
        banded: bool,
    ) -> Tensor:
        attend = partial(_packed_with_sinks, q, k, v, sinks, batch, heads)
        out, log_sum, *ctx.dropout_state = kept_or_computed(kept, attend)
        ctx.save_for_backward(q, k, v, sinks, out, log_sum)
        ctx.batch, ctx.heads, ctx.banded = batch, heads, banded
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, log_sum = ctx.saved_tensors
        if ctx.banded:
            from trainready_kernels.window_gradient import Window, window_gradient

            window = Window(ctx.batch.positions, ctx.heads.window, ctx.heads.scale)
            kv_heads = min(max(BANDED_TOKENS // len(q), 1), k.shape[1])
            grads = window_gradient(q, k, v, out, log_sum, grad, window, kv_heads)
        else:
            arguments = *_causal_examples(ctx.batch), *ctx.dropout_state
            grads = torch.ops.aten._flash_attention_backward(
                grad.contiguous(), q, k, v, out, log_sum, *arguments, **_flash_options(ctx.batch, ctx.heads)
            )
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            sink_probabilities = (sinks.float()[:, None] - log_sum).exp_()
            grad_sinks = -(sink_probabilities.T * (grad.float() * out).sum(2)).sum(0).to(sinks.dtype)
        return *grads, grad_sinks, None, None, None, None
