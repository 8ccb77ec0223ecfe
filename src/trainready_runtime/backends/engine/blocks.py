"""Half a layer: hidden + second(mix(first(norm(hidden)))). Attention and the MLP differ only in `mix`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trainready_kernels import Activation, Operations
from trainready_kernels.adapters import Adapters, LoraOps
from trainready_runtime.backends.engine.projection import Projection
from trainready_runtime.models import families
from trainready_runtime.ops.matrices import Matrix

MLP_ROWS = 4096  # an MLP works through so many tokens at a time, which bounds what it holds


@dataclass(frozen=True)
class Context:
    """What all blocks share in one pass."""

    tables: dict[str | None, families.Tables]  # by the kind of layer; None for all
    attend: families.Attend
    adapters: bool = True


@dataclass
class Inner:
    """What lies between the two projections. It can be computed again instead of being kept."""

    xa: Tensor
    tensors: list[Tensor]  # all that it holds; the mix knows what the first ones are
    anchor: Tensor | None = None  # where autograd traces the mix: the input of its graph


@dataclass
class Kept:
    """What backward needs of some rows."""

    rows: slice
    inverse_rms: Tensor
    xa: Tensor
    inner: Inner | None
    before_post_norm: list[Tensor] = field(default_factory=list)

    @property
    def tensors(self) -> list[Tensor]:
        return [*(self.inner.tensors if self.inner else ()), *self.before_post_norm]


@dataclass
class Block(ABC):
    operations: Operations
    products: LoraOps
    norm: tuple[Tensor, float]
    first: Projection
    second: Projection
    post_norm: tuple[Tensor, float] | None  # Gemma 2 and 3 normalise before they add

    def forward(self, hidden: Tensor, context: Context, *, keep_inner: bool) -> tuple[Tensor, list[Kept]]:
        first, second = self.first.matrix(), self.second.matrix()
        out, kept = torch.empty_like(hidden), []
        for rows in self.pieces(len(hidden)):
            total = None if self.post_norm else out[rows]  # the norm leaves its input there, to be added to
            inverse_rms, inner = self._inner(first, hidden[rows], context, total, trace=keep_inner)
            x = self.second.new_input(len(inverse_rms))
            xa = self.finish_mix(inner, self.second.adapters(second), x)
            self.second.forward(second, x, out[rows], adapters=context.adapters, add=total)
            kept.append(Kept(rows, inverse_rms, xa, inner if keep_inner else None))
            if self.post_norm:
                before = torch.empty_like(out[rows])
                inverse_rms = self.operations.passes.norm(out[rows], *self.post_norm, out[rows], before)
                kept[-1].before_post_norm = [before, inverse_rms]
                out[rows] += hidden[rows]
            del inner, x
        return out, kept

    def backward(self, hidden: Tensor, context: Context, kept: list[Kept], grad: Tensor) -> None:
        """`grad`, which has spare columns, turns from the output's gradient into the input's."""
        first, second, passes = self.first.matrix(), self.second.matrix(), self.operations.passes
        adapters, width = (self.first.adapters(first), self.second.adapters(second)), hidden.shape[1]
        while kept:
            piece = kept.pop()
            grad_out, grad_hidden = grad[piece.rows], grad[piece.rows, :width]
            inner = piece.inner or self._inner(first, hidden[piece.rows], context, None, trace=True)[1]
            if self.post_norm:
                grad_out, (before, inverse_rms) = torch.zeros_like(grad_out), piece.before_post_norm
                passes.norm_backward(
                    before, self.post_norm[0], inverse_rms, grad_hidden.clone(), grad_out[:, :width]
                )

            self.products.lora_up_backward(adapters[1], grad_out, piece.xa)
            grad_projected = self.mix_backward(inner, second.backward(grad_out), *adapters, grad_out)
            x = first.backward(grad_projected)
            passes.norm_backward(hidden[piece.rows], self.norm[0], piece.inverse_rms, x, grad_hidden)
            self.products.lora_down_backward(
                adapters[0], grad_projected, x
            )  # the pass left the norm's output in x
            del inner, grad_projected, x

    def _inner(
        self, first: Matrix, hidden: Tensor, context: Context, twin: Tensor | None, *, trace: bool
    ) -> tuple[Tensor, Inner]:
        x, adapters = self.first.new_input(len(hidden)), self.first.adapters(first)
        inverse_rms = self.operations.passes.norm(hidden, *self.norm, adapters.inputs(x), twin)
        xa, projected = self.products.lora_down(adapters, x), self.new_projected(x)
        self.first.forward(first, x, projected, adapters=context.adapters)
        return inverse_rms, self.start_mix(xa, projected, context, trace=trace)

    def pieces(self, tokens: int) -> list[slice]:
        return [slice(tokens)]

    def new_projected(self, x: Tensor) -> Tensor:
        return x.new_empty(len(x), self.first.outputs)

    @abstractmethod
    def start_mix(self, xa: Tensor, projected: Tensor, context: Context, *, trace: bool) -> Inner:
        """As much of the mix as backward needs."""

    @abstractmethod
    def finish_mix(self, inner: Inner, second: Adapters, x: Tensor) -> Tensor:
        """Writes the mix into x, and x·Aᵀ beside it, which it returns."""

    @abstractmethod
    def mix_backward(
        self, inner: Inner, grad: Tensor, first: Adapters, second: Adapters, grad_out: Tensor
    ) -> Tensor:
        """Adds to the gradients of the second A and the first B. Returns the first projection's output's."""


@dataclass
class MlpBlock(Block):
    activation: Activation

    def pieces(self, tokens: int) -> list[slice]:
        return [slice(start, start + MLP_ROWS) for start in range(0, tokens, MLP_ROWS)]

    def new_projected(self, x: Tensor) -> Tensor:
        """With spare columns, so that its gradient can take its place."""
        return x.new_empty(len(x), self.first.outputs + self.first.spare)

    def start_mix(self, xa: Tensor, projected: Tensor, context: Context, *, trace: bool) -> Inner:
        return Inner(xa, [projected])

    def finish_mix(self, inner: Inner, second: Adapters, x: Tensor) -> Tensor:
        return self.products.glu_lora_down(inner.tensors[0], self.activation, second, x)

    def mix_backward(
        self, inner: Inner, grad: Tensor, first: Adapters, second: Adapters, grad_out: Tensor
    ) -> Tensor:
        gate_up = inner.tensors[0]
        self.products.glu_lora_backward(gate_up, self.activation, grad, first, inner.xa, second, grad_out)
        return gate_up


@dataclass
class AttentionBlock(Block):
    """Its mix differs by family and by kernel, so autograd traces that part."""

    module: Any

    def start_mix(self, xa: Tensor, projected: Tensor, context: Context, *, trace: bool) -> Inner:
        tables = context.tables.get(None) or context.tables[self.module.layer_type]
        early, late = (tables, None) if families.rotates_first(self.module) else (None, tables)
        shared = {table.data_ptr() for table in tables}
        # The hook lives as long as the graph, so it must not lead back to the graph's output.
        saved: list[Tensor] = []

        def note(tensor: Tensor) -> Tensor:
            tensor = tensor.detach()
            if tensor.ndim > 1 and tensor.is_floating_point() and tensor.data_ptr() not in shared:
                saved.append(tensor)
            return tensor

        with torch.set_grad_enabled(trace), torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            anchor = xa.new_empty(()).expand(len(xa), self.first.outputs + self.first.spare)
            q, k, v = _Split.apply(anchor.requires_grad_(trace), projected, self, early)  # type: ignore[no-untyped-call]
            mixed = families.mix(self.module, self.operations, late, context.attend, q, k, v)
        return Inner(xa, [mixed, *saved], anchor)

    def finish_mix(self, inner: Inner, second: Adapters, x: Tensor) -> Tensor:
        return self.products.copy_lora_down(inner.tensors[0], second, x)

    def mix_backward(
        self, inner: Inner, grad: Tensor, first: Adapters, second: Adapters, grad_out: Tensor
    ) -> Tensor:
        assert inner.anchor is not None
        self.products.lora_down_backward(second, grad_out, inner.tensors[0])
        (grad_qkv,) = torch.autograd.grad(inner.tensors[0], inner.anchor, grad)
        self.products.lora_up_backward(first, grad_qkv, inner.xa)
        return grad_qkv


class _Split(torch.autograd.Function):
    """Starts a graph at q, k and v, and gathers their gradients beside spare columns.

    Given RoPE's tables, it rotates q and k where they lie, and their gradients as it gathers them.
    """

    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, qkv: Tensor, block: Block, tables: families.Tables | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.block, ctx.shape, ctx.tables = block, anchor.shape, tables
        q, k, v = torch.split(qkv, block.first.widths, 1)
        if tables is None:  # q and k will be replaced, and v must not hold on to them
            return q, k, v.contiguous()
        q_and_k = qkv[:, : -v.shape[1]]
        block.operations.passes.rotate(q_and_k, *tables, q_and_k, False)
        return q, k, v

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        whole, first, passes = grads[0].new_empty(ctx.shape), ctx.block.first, ctx.block.operations.passes
        outs = torch.split(whole[:, : first.outputs], first.widths, 1)
        for grad, out, tables in zip(grads, outs, (ctx.tables, ctx.tables, None), strict=True):
            if tables:
                passes.rotate(grad, *tables, out, True)
            else:
                passes.copy(grad if grad.stride(1) == 1 else grad.contiguous(), out)
        return whole, None, None, None
