"""Computes a slice's probabilities and the gradient of its scores: in PyTorch, or with Triton kernels."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import pad

from trainready_runtime.ops.batches import Batch
from trainready_runtime.ops.slices import ALIGNMENT, LONGEST_SLICE, SHORTEST_SLICE, Slice, slices

if TYPE_CHECKING:
    from trainready_kernels.softmax import CausalMask
    from trainready_runtime.ops.attention import Heads

_FEW_HEADS = 8  # with no more query heads, launches are the bottleneck, so slices are made longer


def scores_of(q: Tensor, k: Tensor, softcap: float | None) -> Tensor:
    """Returns the fp32 scores of scaled queries [batch, queries, dim] against keys [batch, keys, dim]."""
    if _multiplies_into_fp32(q.device, q.dtype):
        scores = fp32_matmul(q, k.mT)
    else:  # scores reach dozens, where rounding to 16 bits would change a probability by a tenth
        with torch.autocast(q.device.type, enabled=False):
            scores = torch.bmm(q.float(), k.mT.float())
    return scores.div_(softcap).tanh_().mul_(softcap) if softcap else scores


def probabilities_of(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Returns the softmax of the scores. A sink is one more score, whose probability is dropped."""
    if sinks is None:
        return scores.softmax(-1)
    kept = torch.sigmoid(scores.logsumexp(-1, keepdim=True) - sinks)
    return scores.softmax(-1).mul_(kept)


class SliceSoftmax:
    """Holds the inputs of one pass, arranged for batched matmuls over the KV heads."""

    def __init__(
        self, k: Tensor, v: Tensor, sinks: Tensor | None, batch: Batch, heads: Heads, log_sums: Tensor
    ) -> None:
        self.heads, self.kv_heads, self.lengths = heads, k.shape[1], batch.lengths
        self.log_sums = log_sums  # [tokens, heads]; only the Triton kernels write and read it
        padding = 0, 0, 0, 0, 0, -len(k) % ALIGNMENT
        self.k, self.v = (pad(x, padding).transpose(0, 1) for x in (k, v))
        self.sinks = None if sinks is None else sinks.float().view(self.kv_heads, 1, -1, 1)
        self.indices = torch.arange(max(len(k), LONGEST_SLICE), device=k.device)
        reach = batch.positions.clamp(max=heads.window - 1) if heads.window else batch.positions
        self.first_keys = self.indices[: len(k)] - reach

    def slices(self) -> Iterator[Slice]:
        return slices(self.lengths, self.heads.window, SHORTEST_SLICE, LONGEST_SLICE)

    def start_backward(self, out: Tensor, grad: Tensor) -> None:
        """Prepares for `softmax_backward`, given attention's output and its gradient."""

    def by_kv_head(self, x: Tensor) -> Tensor:
        """Views [tokens, heads, dim] as [kv_heads, tokens, heads of a group, dim]."""
        return torch.unflatten(x, 1, (self.kv_heads, -1)).transpose(0, 1)

    def scaled_queries(self, q: Tensor) -> Tensor:
        rows = self.by_kv_head(q).flatten(1, 2)
        return rows if self.heads.scale == 1 else rows * self.heads.scale

    def probabilities(self, queries: Tensor, part: Slice) -> Tensor:
        """Returns the probabilities of a slice's scaled queries, in their dtype."""
        return self._softmax(self.scores(queries, part), part).to(queries.dtype)

    def softmax_backward(
        self, queries: Tensor, part: Slice, grad_out: Tensor, grad_sinks: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Returns the probabilities and the gradient of the scores. Adds to `grad_sinks`."""
        scores, softcap = self.scores(queries, part), self.heads.softcap
        cap_slope = (scores / softcap).square_().neg_().add_(1) if softcap else None
        probabilities = self._softmax(scores, part)
        del scores

        # The softmax's gradient is p·g - p·sum(p·g).
        weighted = self.grad_probabilities(grad_out, part).mul_(probabilities)
        totals = weighted.sum(2, keepdim=True)
        if grad_sinks is not None:
            per_query = (probabilities.sum(2, keepdim=True) - 1) * totals
            grad_sinks += per_query.view(self.kv_heads, -1, grad_sinks.shape[2], 1).sum(1, keepdim=True)
        grad_scores = torch.empty_like(weighted, dtype=queries.dtype)
        torch.addcmul(weighted, probabilities, totals, value=-1, out=grad_scores)
        del weighted
        if cap_slope is not None:
            grad_scores *= cap_slope
        return probabilities.to(queries.dtype), grad_scores

    def scores(self, queries: Tensor, part: Slice) -> Tensor:
        return scores_of(queries, self.k[:, part.keys], self.heads.softcap)

    def grad_probabilities(self, grad_out: Tensor, part: Slice) -> Tensor:
        return fp32_matmul(grad_out, self.v[:, part.keys].mT)

    def _softmax(self, scores: Tensor, part: Slice) -> Tensor:
        """Masks the slice's scores in place, and returns their probabilities in fp32."""
        queries, keys = part.queries, part.keys
        count = queries.stop - queries.start
        by_query = scores.view(self.kv_heads, count, -1, scores.shape[2])
        own = by_query[..., queries.start - keys.start :]
        own.masked_fill_(self._future[:count, :, : own.shape[3]], -torch.inf)
        if part.common_start > keys.start:
            too_early = self.indices[keys.start : part.common_start] < self.first_keys[queries, None, None]
            by_query[..., : too_early.shape[2]].masked_fill_(too_early, -torch.inf)
        return probabilities_of(by_query, self.sinks).view(scores.shape)

    @functools.cached_property
    def _future(self) -> Tensor:
        return self.indices[:LONGEST_SLICE] > self.indices[:LONGEST_SLICE, None, None]


class TritonSoftmax(SliceSoftmax):
    """One kernel does all that lies between the matmuls. Imports are late, since some devices lack Triton."""

    def probabilities(self, queries: Tensor, part: Slice) -> Tensor:
        from trainready_kernels.softmax import causal_softmax

        return causal_softmax(self.scores(queries, part), self._mask(part), queries.dtype, self.log_sums)

    def softmax_backward(
        self, queries: Tensor, part: Slice, grad_out: Tensor, grad_sinks: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        from trainready_kernels.softmax import causal_softmax_backward

        scores, grad = self.scores(queries, part), self.grad_probabilities(grad_out, part)
        return causal_softmax_backward(scores, self._mask(part), grad, queries.dtype)

    def _mask(self, part: Slice) -> CausalMask:
        from trainready_kernels.softmax import CausalMask

        return CausalMask(self.first_keys, part.queries, part.keys)


class FusedScoreGradient(TritonSoftmax):
    """Its backward pass stores no fp32 scores, so the same memory holds slices of twice the size."""

    def slices(self) -> Iterator[Slice]:
        longest = 2 * LONGEST_SLICE if self.log_sums.shape[1] <= _FEW_HEADS else LONGEST_SLICE
        return slices(self.lengths, self.heads.window, 2 * SHORTEST_SLICE, longest)

    def start_backward(self, out: Tensor, grad: Tensor) -> None:
        from trainready_kernels.score_gradient import RowSums, output_dots

        self.row_sums = RowSums(self.log_sums, output_dots(out, grad))

    def softmax_backward(
        self, queries: Tensor, part: Slice, grad_out: Tensor, grad_sinks: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        from trainready_kernels.score_gradient import score_gradient

        k, v = (x[:, part.keys].transpose(0, 1) for x in (self.k, self.v))
        return score_gradient(queries, grad_out, k, v, self.row_sums, self._mask(part))


def fp32_matmul(left: Tensor, right: Tensor) -> Tensor:
    """Multiplies batches of matrices into fp32. Some devices round the result to 16 bits first."""
    if _multiplies_into_fp32(left.device, left.dtype):
        return torch.bmm(left, right, out_dtype=torch.float32)
    return torch.bmm(left, right).float()


@functools.cache
def _multiplies_into_fp32(device: torch.device, dtype: torch.dtype) -> bool:
    """Tests whether a 16-bit matmul can return its fp32 sums. It depends on torch, BLAS and the GPU."""
    if dtype == torch.float32 or device.type != "cuda":
        return False
    ones = torch.ones(2, 16, 16, dtype=dtype, device=device)
    try:
        return bool((torch.bmm(ones, ones.mT, out_dtype=torch.float32) == 16).all())
    except (TypeError, RuntimeError):
        return False
