"""Routed experts with LoRA adapters, forward and backward, built from grouped matmuls.

Each token goes to `top_k` experts. These (token, expert) pairs are sorted by expert, so that each expert's
rows are adjacent, and one grouped matmul serves all experts. An adapter adds its low-rank term to that
matmul's result: the frozen weights are never merged with it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from trainready_kernels import Activation

RANK_STEP = 16  # ranks are padded to a multiple of this, the least that matrix units take


@dataclass(frozen=True)
class ClampedGlu:
    """gpt-oss's GLU, `gate * sigmoid(alpha * gate) * (up + 1)`, with gate and up in alternating columns.

    Gate is first clamped to at most `limit`, and up to between `-limit` and `limit`.
    """

    alpha: float
    limit: float


class Rows(NamedTuple):
    """Stands for `matrix[indices]`, without the copy. `indices` has an entry for each sorted pair."""

    matrix: Tensor
    indices: Tensor


class LowRank(NamedTuple):
    """The term `rows[pair] @ factors[expert]`, which a grouped matmul adds to its result."""

    rows: Tensor  # [pairs, rank]
    factors: Tensor  # [experts, rank, outputs]


class GroupedMatmul(Protocol):
    def __call__(
        self,
        x: Rows,
        weight: Tensor,
        starts: Tensor,
        out: Rows,
        *,
        scale: float = 1.0,
        low_rank: LowRank | None = None,
        bias: Tensor | None = None,
    ) -> None: ...


@dataclass(frozen=True)
class ExpertOps:
    """The steps of `routed_experts`. `trainready_kernels.reference_experts` defines what each computes."""

    matmul: GroupedMatmul
    factor_gradient: Callable[[Tensor, Rows, Tensor], Tensor]
    copy_factor: Callable[[Tensor, Tensor], None]
    glu: Callable[[Tensor, Tensor, Activation | ClampedGlu], Tensor]
    glu_backward: Callable[[Tensor, Tensor, Activation | ClampedGlu, Tensor], Tensor]
    waits: bool = False  # whether the host waits for the groups' sizes, which rules out CUDA graphs


class ExpertAdapter(NamedTuple):
    """Adds `scale * x @ a[expert].T @ b[expert]` to an expert's output. Any strides and dtype will do."""

    a: Tensor  # [experts, rank, inputs]
    b: Tensor  # [experts, rank, outputs]
    scale: float


@dataclass(frozen=True)
class ExpertLinear:
    """One frozen linear layer for each expert.

    `pieces` yields the weights of consecutive experts, as [some experts, outputs, inputs]. So quantised
    weights can be unpacked a piece at a time.
    """

    pieces: Callable[[], Iterable[Tensor]]
    experts: int
    outputs: int
    bias: Tensor | None = None  # [experts, outputs]
    adapter: ExpertAdapter | None = None


@dataclass(frozen=True)
class Routing:
    """The pairs, sorted by expert. Expert `e` has those from `starts[e]` up to `starts[e + 1]`."""

    starts: Tensor
    slots: Tensor  # each pair's place in the router's flattened [tokens, top_k] output
    tokens: Tensor  # each pair's token
    in_order: Tensor  # 0, 1, 2, ...: the indices of a matrix that is already sorted


def sort_by_expert(chosen: Tensor, experts: int) -> Routing:
    """Sorts the router's choices [tokens, top_k], without waiting for the device."""
    device = chosen.device
    sorted_experts, slots = chosen.flatten().int().sort(stable=True)
    starts = torch.searchsorted(sorted_experts, torch.arange(experts + 1, dtype=torch.int32, device=device))
    return Routing(starts, slots, slots // chosen.shape[1], torch.arange(len(slots), device=device))


def routed_experts(
    ops: ExpertOps,
    x: Tensor,
    chosen: Tensor,
    scores: Tensor,
    gate_up: ExpertLinear,
    down: ExpertLinear,
    activation: Activation | ClampedGlu,
) -> Tensor:
    """Returns the sum of `score * down(glu(gate_up(x)))` over each token's experts, as [tokens, dim].

    `chosen` and `scores` are the router's, each [tokens, top_k]. x, `scores` and the adapters get gradients.
    The backward pass overwrites what the forward pass saved, so it can run only once.
    """
    routing = sort_by_expert(chosen, gate_up.experts)
    factors: list[Tensor | None] = []
    for linear in (gate_up, down):
        factors += [linear.adapter.a, linear.adapter.b] if linear.adapter else [None, None]
    layers = _GroupedLinear(ops, gate_up, routing, gate_up.bias), _GroupedLinear(ops, down, routing)
    out: Tensor = _RoutedExperts.apply(ops, routing, *layers, activation, x, scores, *factors)  # type: ignore[no-untyped-call]
    if down.bias is None:
        return out
    # The scores are applied ahead of `down`, so its bias is weighted separately.
    all_scores = x.new_zeros(len(x), len(down.bias)).scatter(1, chosen, scores.to(x.dtype))
    return torch.addmm(out, all_scores, down.bias)


@dataclass(frozen=True)
class _GroupedLinear:
    """An `ExpertLinear` applied to sorted pairs."""

    ops: ExpertOps
    linear: ExpertLinear
    routing: Routing
    bias: Tensor | None = None

    def forward(self, x: Rows, out: Rows) -> Tensor | None:
        """Fills `out`. Returns the scaled x·Aᵀ, if there is an adapter."""
        adapter, low_rank = self.linear.adapter, None
        if adapter:
            low_rank = self._low_rank(x, adapter.a, adapter.b, adapter.scale)
        self._matmul(x, out, low_rank, transposed=False)
        return low_rank.rows if low_rank else None

    def backward(self, grad: Rows, grad_x: Rows) -> Tensor | None:
        """Fills `grad_x`. Returns the scaled grad·B, if there is an adapter."""
        adapter, low_rank = self.linear.adapter, None
        if adapter:
            low_rank = self._low_rank(grad, adapter.b, adapter.a, adapter.scale)
        self._matmul(grad, grad_x, low_rank, transposed=True)
        return low_rank.rows if low_rank else None

    def adapter_gradients(
        self, x: Rows, xa: Tensor | None, grad: Rows, grad_xa: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """Returns the gradients of A and B. `xa` comes from `forward`, and `grad_xa` from `backward`."""
        adapter = self.linear.adapter
        if not adapter or xa is None or grad_xa is None:
            return None, None
        return self._factor_gradient(adapter.a, grad_xa, x), self._factor_gradient(adapter.b, xa, grad)

    def _factor_gradient(self, factor: Tensor, narrow: Tensor, wide: Rows) -> Tensor:
        gradient = self.ops.factor_gradient(narrow, wide, self.routing.starts)[:, : factor.shape[1]]
        if factor.is_contiguous():
            return gradient
        in_its_layout = torch.empty_like(factor)
        self.ops.copy_factor(gradient, in_its_layout)
        return in_its_layout

    def _low_rank(self, x: Rows, first: Tensor, second: Tensor, scale: float) -> LowRank:
        first, in_order = self._padded(first, x.matrix), self.routing.in_order
        rows = x.matrix.new_empty(len(in_order), first.shape[1])
        self.ops.matmul(x, first, self.routing.starts, Rows(rows, in_order), scale=scale)
        return LowRank(rows, self._padded(second, x.matrix))

    def _padded(self, factor: Tensor, like: Tensor) -> Tensor:
        """Returns a contiguous copy of A or B in the dtype of `like`, with its rank padded by zeros."""
        experts, rank, dim = factor.shape
        padding = -rank % RANK_STEP
        allocate = like.new_zeros if padding else like.new_empty
        padded = allocate(experts, rank + padding, dim)
        self.ops.copy_factor(factor, padded[:, :rank])
        return padded

    def _matmul(self, x: Rows, out: Rows, low_rank: LowRank | None, *, transposed: bool) -> None:
        first = 0
        for weight in self.linear.pieces():
            experts = slice(first, first + len(weight))
            self.ops.matmul(
                x,
                weight.mT if transposed else weight,
                self.routing.starts[first : experts.stop + 1],
                out,
                low_rank=LowRank(low_rank.rows, low_rank.factors[experts]) if low_rank else None,
                bias=None if transposed or self.bias is None else self.bias[experts],
            )
            first = experts.stop


class _RoutedExperts(torch.autograd.Function):
    """Weights the GLU's output by the scores, rather than `down`'s, which is wider and need not be saved."""

    @staticmethod
    def forward(
        ctx: Any,
        ops: ExpertOps,
        routing: Routing,
        gate_up: _GroupedLinear,
        down: _GroupedLinear,
        activation: Activation | ClampedGlu,
        x: Tensor,
        scores: Tensor,
        *factors: Tensor | None,
    ) -> Tensor:
        x, in_order = x.contiguous(), routing.in_order
        projected = x.new_empty(len(in_order), gate_up.linear.outputs)
        gate_up_xa = gate_up.forward(Rows(x, routing.tokens), Rows(projected, in_order))
        sorted_scores = scores.flatten()[routing.slots].float()
        mixed = ops.glu(projected, sorted_scores, activation)
        out = x.new_empty(len(in_order), down.linear.outputs)
        down_xa = down.forward(Rows(mixed, in_order), Rows(out, routing.slots))
        del mixed

        ctx.steps, ctx.scores_shape = (ops, routing, gate_up, down, activation), scores.shape
        ctx.save_for_backward(x, sorted_scores, projected, gate_up_xa, down_xa)
        return out.view(*scores.shape, down.linear.outputs).sum(1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ops, routing, gate_up, down, activation = ctx.steps
        x, sorted_scores, projected, gate_up_xa, down_xa = ctx.saved_tensors
        in_order = routing.in_order

        grad_out = Rows(grad.contiguous(), routing.tokens)
        mixed = Rows(x.new_empty(len(in_order), projected.shape[1] // 2), in_order)
        grad_xa = down.backward(grad_out, mixed)
        # `projected` becomes its own gradient, and the gradient in `mixed` becomes the GLU's output.
        grad_sorted_scores = ops.glu_backward(projected, sorted_scores, activation, mixed.matrix)
        down_grads = down.adapter_gradients(mixed, down_xa, grad_out, grad_xa)
        del mixed

        grad_projected = Rows(projected, in_order)
        grad_pairs = x.new_empty(len(in_order), x.shape[1])
        grad_xa = gate_up.backward(grad_projected, Rows(grad_pairs, routing.slots))
        grad_x = grad_pairs.view(*ctx.scores_shape, x.shape[1]).sum(1)
        del grad_pairs
        gate_up_grads = gate_up.adapter_gradients(
            Rows(x, routing.tokens), gate_up_xa, grad_projected, grad_xa
        )
        grad_scores = torch.empty_like(sorted_scores).scatter_(0, routing.slots, grad_sorted_scores)
        grads = grad_x, grad_scores.view(ctx.scores_shape), *gate_up_grads, *down_grads
        return None, None, None, None, None, *grads
