"""The usual block, `hidden + out_proj(mixer(in_proj(norm(hidden))))`, with a handwritten backward pass.

Attention and the MLP are both such blocks, and differ only in their mixer.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from trainready_kernels import InplaceOps, Residual
from trainready_kernels.adapters import Adapters
from trainready_runtime.models.blocks.base import Block, Chunking, Keepable
from trainready_runtime.models.blocks.cost import Cost, Sizing
from trainready_runtime.models.blocks.parts import Norm, Part
from trainready_runtime.models.blocks.projection import Projection
from trainready_runtime.models.blocks.trace import Trace, trace
from trainready_runtime.ops.attention import HeadShape
from trainready_runtime.ops.context import Context, RopeTables
from trainready_runtime.ops.kept_output import KeptOutput
from trainready_runtime.ops.matrices import Matrix


@dataclass
class MixerState:
    """The activations between the two projections. Gradient checkpointing recomputes these."""

    xa: Tensor  # x·Aᵀ of `in_proj`
    tensors: list[Tensor]
    trace: Trace | None = None


class Mixer(ABC):
    """What lies between a block's two projections.

    A subclass defines `mix` and `cost`, and autograd supplies the backward pass. To write that by hand,
    override `start`, `finish` and `backward` too, as `GatedMlp` does.
    """

    parts: Sequence[Part] = ()  # its own norms and weights, besides the projections
    # These mean what they mean in `Block`.
    consumes: Sequence[str] = ()
    produces: Sequence[str] = ()
    head_shapes: Sequence[HeadShape] = ()
    window: int | None = None
    chunked_by: Chunking = None  # "tokens" is for a mixer that reads nothing but each token's own row
    longest_chunk: int | None = None
    capturable = True

    def __init__(self, in_proj: Projection, out_proj: Projection) -> None:
        self.in_proj, self.out_proj = in_proj, out_proj
        self.dims = in_proj.dims  # how the output of `in_proj` is split into the arguments of `mix`

    @abstractmethod
    def cost(self, sizing: Sizing) -> Cost:
        """Returns the mixer's own cost, with the output of `in_proj` but without the projections."""

    def keepable(self, sizing: Sizing) -> dict[Keepable, Cost]:
        """Means what it means in `Block`. Only a mixer that attends exactly once may name "attention"."""
        return {}

    @abstractmethod
    def mix(self, context: Context, *projected: Tensor) -> Tensor:
        """Returns the input of `out_proj` as [tokens, dim], with differentiable operations only."""

    def new_projected(self, x: Tensor) -> Tensor:
        """Allocates the output of `in_proj`."""
        return x.new_empty(len(x), self.in_proj.outputs)

    def start(self, xa: Tensor, projected: Tensor, context: Context, *, record: bool) -> MixerState:
        """Computes as much of the mixer as its backward pass needs."""
        # Autograd sees this memoryless stand-in as the input, so that the gradient comes back padded.
        anchor = xa.new_empty(()).expand(len(xa), self.in_proj.outputs + self.in_proj.padding)
        graph = trace(
            lambda own: self.mix_projected(own, anchor, projected),
            anchor.requires_grad_(record),
            context,
            self.consumes,
            self.produces,
            record=record,
        )
        return MixerState(xa, graph.tensors, graph)

    def mix_projected(self, context: Context, anchor: Tensor, projected: Tensor) -> Tensor:
        """Splits the output of `in_proj`, and mixes it."""
        return self.mix(context, *split_projected(anchor, projected, self.dims, context))

    def finish(self, state: MixerState, context: Context, adapters: Adapters, x: Tensor) -> Tensor:
        """Fills x, the padded input of `out_proj`, whose `adapters` are given. Returns x·Aᵀ."""
        return context.lora_ops.copy_lora_down(state.tensors[0], adapters, x)

    def backward(
        self,
        state: MixerState,
        context: Context,
        grad: Tensor,
        in_adapters: Adapters,
        out_adapters: Adapters,
        grad_out: Tensor,
    ) -> Tensor:
        """Turns the gradient of the mixer's output into the padded gradient of `in_proj`'s output.

        On the way, it adds to the gradients of `out_proj`'s A and of `in_proj`'s B.
        """
        assert state.trace
        context.lora_ops.lora_down_backward(out_adapters, grad_out, state.trace.output)
        grad_projected = state.trace.source_gradient(grad, context)
        context.lora_ops.lora_up_backward(in_adapters, grad_projected, state.xa)
        return grad_projected


@dataclass
class _SavedChunk:
    """What the backward pass needs for some of the tokens."""

    rows: slice
    context: Context
    inverse_rms: Tensor | None
    xa: Tensor  # x·Aᵀ of `out_proj`
    state: MixerState | None
    attention: KeptOutput | None
    branch: Tensor | None = None  # the input of `post_norm`
    branch_inverse_rms: Tensor | None = None

    @property
    def tensors(self) -> list[Tensor]:
        kept = [*(self.attention or ()), self.branch]
        large = [each for each in kept if each is not None and each.ndim > 1]
        return [*(self.state.tensors if self.state else ()), *large]


class MixerBlock(Block):
    """Computes `(hidden + post_norm(out_proj(mix(in_proj(norm(hidden))))) * branch_scale) * output_scale`."""

    def __init__(
        self,
        norm: Norm | None,
        mixer: Mixer,
        *,
        post_norm: Norm | None = None,
        branch_scale: float = 1.0,
        output_scale: float | Tensor = 1.0,
    ) -> None:
        self.norm, self.mixer, self.post_norm = norm, mixer, post_norm
        self.in_proj, self.out_proj = mixer.in_proj, mixer.out_proj
        self.branch_scale, self._output_scale = branch_scale, output_scale
        norms = [each for each in (norm, post_norm) if each]
        self.parts = [*norms, *mixer.parts, self.in_proj, self.out_proj]
        self.consumes, self.produces, self.head_shapes = mixer.consumes, mixer.produces, mixer.head_shapes
        self.chunked_by, self.longest_chunk = mixer.chunked_by, mixer.longest_chunk
        self.capturable, self.window = mixer.capturable, mixer.window
        # In the plain case, the residual is added by the matmul of `out_proj`.
        self._fuses_residual = norm is not None and post_norm is None and branch_scale == 1

    @cached_property
    def output_scale(self) -> float:
        """Reads the scale only when it is needed, since a buffer has no value on the meta device."""
        return float(self._output_scale)

    def cost(self, sizing: Sizing) -> Cost:
        in_proj, mixer = self.in_proj.cost(sizing), self.mixer.cost(sizing)
        own = Cost(
            input_bytes=sizing.itemsize * self.in_proj.inputs,
            recompute_flops=in_proj.matmul_flops + mixer.mixer_flops,
        )
        return own + in_proj + mixer + self.out_proj.cost(sizing) + self._branch_cost(sizing)

    def keepable(self, sizing: Sizing) -> dict[Keepable, Cost]:
        own: dict[Keepable, Cost] = {"branch": self._branch_cost(sizing)} if self.post_norm else {}
        return own | self.mixer.keepable(sizing)

    def compute(self, hidden: Tensor, context: Context) -> Tensor:
        x = self.norm(hidden, context) if self.norm else hidden
        mixed = self.mixer.mix(context, *self.in_proj.split(x, context, self.mixer.dims))
        branch = self.out_proj(mixed, context)
        if self.post_norm:
            branch = self.post_norm(branch, context)
        out = torch.add(hidden, branch, alpha=self.branch_scale)
        return out if self.output_scale == 1 else out * self.output_scale

    def forward(
        self, hidden: Tensor, context: Context, *, save: bool, keep: Collection[Keepable] = ()
    ) -> tuple[Tensor, list[_SavedChunk]]:
        in_matrix, out_matrix = self.in_proj.matrix(), self.out_proj.matrix()
        out, saved = torch.empty_like(hidden), []
        for rows, own in self._chunks(len(hidden), context):
            chunk_in, chunk_out = hidden[rows], out[rows]
            residual = chunk_out if self._fuses_residual else None
            attention: KeptOutput | None = [] if "attention" in keep else None
            inverse_rms, state = self._start(
                in_matrix, chunk_in, _keeping(own, attention), residual, record=save
            )
            x = self.out_proj.new_input(len(chunk_in))
            xa = self.mixer.finish(state, own, self.out_proj.adapters(out_matrix), x)
            branch = torch.empty_like(chunk_out) if self.post_norm else chunk_out
            self.out_proj.forward(out_matrix, x, branch, adapters=context.adapters, add=residual)
            saved.append(_SavedChunk(rows, own, inverse_rms, xa, state if save else None, attention))
            if not self._fuses_residual:
                saved[-1].branch_inverse_rms = self._add_residual(chunk_in, branch, chunk_out, context)
            if self.post_norm and (save or "branch" in keep):
                saved[-1].branch = branch
            del state, x, branch  # before the next chunk allocates its own
        if self.output_scale != 1 and not self.post_norm:
            out *= self.output_scale
        return out, saved

    def backward(self, hidden: Tensor, context: Context, saved: list[_SavedChunk], grad: Tensor) -> None:
        in_matrix, out_matrix = self.in_proj.matrix(), self.out_proj.matrix()
        in_adapters, out_adapters = self.in_proj.adapters(in_matrix), self.out_proj.adapters(out_matrix)
        lora_ops, passes, dim = context.lora_ops, context.operations.passes, hidden.shape[1]
        if self.output_scale != 1:
            grad *= self.output_scale  # with its padding, since torch is slower on a slice
        while saved:
            chunk = saved.pop()
            chunk_in, grad_out, grad_hidden = hidden[chunk.rows], grad[chunk.rows], grad[chunk.rows, :dim]
            state = chunk.state or self._recompute(chunk, chunk_in, in_matrix, out_matrix)
            if not self._fuses_residual:
                grad_out = self._branch_gradient(chunk, grad_out, context)

            lora_ops.lora_up_backward(out_adapters, grad_out, chunk.xa)
            grad_projected = self.mixer.backward(
                state, chunk.context, out_matrix.backward(grad_out), in_adapters, out_adapters, grad_out
            )
            x = in_matrix.backward(grad_projected)
            if self.norm:
                assert chunk.inverse_rms is not None
                # This also replaces the gradient in x with the norm's output, which A's gradient needs.
                passes.norm_backward(chunk_in, self.norm.weight, chunk.inverse_rms, x, grad_hidden)
            else:
                grad_hidden += x
                x = chunk_in
            lora_ops.lora_down_backward(in_adapters, grad_projected, x)
            del state, grad_projected, x

    def _branch_cost(self, sizing: Sizing) -> Cost:
        """Returns the cost of the input of `post_norm`. Without that norm, backward needs no branch."""
        if not self.post_norm:
            return Cost()
        flops = self.out_proj.cost(sizing).matmul_flops
        return Cost(saved_bytes=sizing.itemsize * self.out_proj.outputs, recompute_flops=flops)

    def _chunks(self, tokens: int, context: Context) -> list[tuple[slice, Context]]:
        """Lists the rows to work on at a time, each with its context."""
        if self.chunked_by == "examples" and context.example_chunks:
            return context.example_chunks
        step = tokens
        if self.chunked_by == "tokens":
            step = min(context.chunk_tokens, self.longest_chunk or tokens)
        return [(slice(start, start + step), context) for start in range(0, tokens, step)]

    def _start(
        self, matrix: Matrix, hidden: Tensor, context: Context, residual_out: Tensor | None, *, record: bool
    ) -> tuple[Tensor | None, MixerState]:
        """Runs the norm and `in_proj`, and starts the mixer. Copies `hidden` into `residual_out`."""
        x, adapters = self.in_proj.new_input(len(hidden)), self.in_proj.adapters(matrix)
        passes, inverse_rms = context.operations.passes, None
        if self.norm:
            inverse_rms = passes.norm(
                hidden, self.norm.weight, self.norm.eps, adapters.inputs(x), residual_out
            )
        else:
            passes.copy(hidden, adapters.inputs(x))
        xa, projected = context.lora_ops.lora_down(adapters, x), self.mixer.new_projected(x)
        self.in_proj.forward(matrix, x, projected, adapters=context.adapters)
        return inverse_rms, self.mixer.start(xa, projected, context, record=record)

    def _recompute(
        self, chunk: _SavedChunk, hidden: Tensor, in_matrix: Matrix, out_matrix: Matrix
    ) -> MixerState:
        """Returns a checkpointed chunk's state, and restores its branch if that is needed."""
        context = chunk.context
        _, state = self._start(in_matrix, hidden, _keeping(context, chunk.attention), None, record=True)
        if self.post_norm and chunk.branch is None:
            x, chunk.branch = self.out_proj.new_input(len(hidden)), torch.empty_like(hidden)
            self.mixer.finish(state, context, self.out_proj.adapters(out_matrix), x)
            self.out_proj.forward(out_matrix, x, chunk.branch, adapters=context.adapters)
        return state

    def _add_residual(self, hidden: Tensor, branch: Tensor, out: Tensor, context: Context) -> Tensor | None:
        """Writes the sum into `out`. With `post_norm`, it also scales that, and returns the norm's 1/RMS."""
        if norm := self.post_norm:
            residual = Residual(hidden, self.branch_scale, self.output_scale)
            return context.operations.passes.norm_and_add(branch, norm.weight, norm.eps, out, residual)
        torch.add(hidden, branch, alpha=self.branch_scale, out=out)
        return None

    def _branch_gradient(self, chunk: _SavedChunk, grad: Tensor, context: Context) -> Tensor:
        """Returns the padded gradient of the output of `out_proj`."""
        if not self.post_norm:
            return grad * self.branch_scale
        branch, inverse_rms = chunk.branch, chunk.branch_inverse_rms
        assert branch is not None and inverse_rms is not None
        result, dim, weight = torch.empty_like(grad), branch.shape[1], self.post_norm.weight
        if self.branch_scale != 1:
            weight = weight.float() * self.branch_scale
        context.operations.passes.norm_gradient(branch, weight, inverse_rms, grad[:, :dim], result[:, :dim])
        result[:, dim:].zero_()
        return result


def _keeping(context: Context, attention: KeptOutput | None) -> Context:
    """Returns a context whose `attend` fills or reads `attention`."""
    return context if attention is None else replace(context, kept_attention=attention)


def split_projected(
    anchor: Tensor, projected: Tensor, dims: list[int], context: Context, rope: RopeTables | None = None
) -> tuple[Tensor, ...]:
    """Starts a graph at views of `projected`. With `rope`, it first rotates q and k in place."""
    pieces: tuple[Tensor, ...] = _Split.apply(anchor, projected, dims, context.operations.passes, rope)  # type: ignore[no-untyped-call]
    return pieces


class _Split(torch.autograd.Function):
    """Its backward pass gathers the pieces' gradients into one padded matrix, as the anchor's gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        anchor: Tensor,
        projected: Tensor,
        dims: list[int],
        passes: InplaceOps,
        rope: RopeTables | None,
    ) -> tuple[Tensor, ...]:
        ctx.shape, ctx.dims, ctx.passes, ctx.rope = anchor.shape, dims, passes, rope
        if rope:
            q_and_k = projected[:, : dims[0] + dims[1]]
            passes.rotate(q_and_k, *rope, q_and_k, False)
        return torch.split(projected, dims, 1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        padded = grads[0].new_empty(ctx.shape)
        outs = torch.split(padded[:, : sum(ctx.dims)], ctx.dims, 1)
        for index, (grad, out) in enumerate(zip(grads, outs, strict=True)):
            if ctx.rope and index < 2:
                ctx.passes.rotate(grad, *ctx.rope, out, True)
            else:
                ctx.passes.copy(grad if grad.stride(1) == 1 else grad.contiguous(), out)
        return padded, None, None, None, None
