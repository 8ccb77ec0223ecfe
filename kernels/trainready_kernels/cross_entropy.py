"""The fused linear cross-entropy: a Triton kernel turns each chunk of logits into losses and a gradient."""

# mypy: allow-untyped-decorators

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainready_kernels.chunked_loss import chunked_loss
from trainready_kernels.launch import Tile, ceil_div, launch

_SAFE_CAP = tl.constexpr(32.0)  # exp(-2 * cap) is still a normal fp32 number


@triton.jit(do_not_specialize=["row_count"], do_not_specialize_on_alignment=["labels_ptr"])
def _cross_entropy_rows(
    logits_ptr: tl.tensor, labels_ptr: tl.tensor, losses_ptr: tl.tensor,
    row_count: tl.tensor, gradient_scale: tl.tensor, SOFTCAP: tl.constexpr,
    VOCABULARY: tl.constexpr, GRADIENT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    live = rows < row_count
    labels = tl.load(labels_ptr + rows, live, -1).to(tl.int32)
    counted = labels >= 0
    row_ptrs = logits_ptr + rows * VOCABULARY
    target = _load_capped(row_ptrs + labels, counted, SOFTCAP)

    if SOFTCAP > 0 and SOFTCAP <= _SAFE_CAP:
        # The cap stands in for the largest logit, so each row takes one reduction and not two a tile.
        largest = tl.full((ROWS, 1), SOFTCAP, tl.float32)
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, VOCABULARY, COLUMNS):
            columns = start + tl.arange(0, COLUMNS)[None, :]
            logits = _load_capped(row_ptrs + columns, counted & (columns < VOCABULARY), SOFTCAP)
            sums += tl.where(columns < VOCABULARY, tl.exp(logits - SOFTCAP), 0.0)
        total = tl.sum(sums, 1)[:, None]
    else:
        # One pass finds the largest logit and the sum of exponentials, which it rescales as that grows.
        largest = target
        total = tl.zeros((ROWS, 1), tl.float32)
        for start in range(0, VOCABULARY, COLUMNS):
            columns = start + tl.arange(0, COLUMNS)[None, :]
            logits = _load_capped(row_ptrs + columns, counted & (columns < VOCABULARY), SOFTCAP)
            logits = tl.where(columns < VOCABULARY, logits, -float("inf"))
            grown = tl.maximum(largest, tl.max(logits, 1)[:, None])
            total = total * tl.exp(largest - grown) + tl.sum(tl.exp(logits - grown), 1)[:, None]
            largest = grown
    tl.store(losses_ptr + rows, tl.where(counted, largest - target + tl.log(total), 0.0), live)

    if GRADIENT:
        tl.debug_barrier()  # every thread has read `target` before one of them overwrites it
        scale = tl.where(counted, gradient_scale, 0.0)
        for start in range(0, VOCABULARY, COLUMNS):
            columns = start + tl.arange(0, COLUMNS)[None, :]
            logits = _load_capped(row_ptrs + columns, counted & (columns < VOCABULARY), SOFTCAP)
            probabilities = tl.exp(tl.where(columns < VOCABULARY, logits - largest, 0.0)) * (1 / total)
            gradient = tl.where(columns == labels, probabilities - 1, probabilities)
            if SOFTCAP > 0:
                gradient *= 1 - logits * logits * SOFTCAP**-2
            tl.store(row_ptrs + columns, gradient * scale, live & (columns < VOCABULARY))


@triton.jit
def _load_capped(pointers: tl.tensor, inside: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    logits = tl.load(pointers, inside, 0.0).to(tl.float32)
    if SOFTCAP > 0:  # tanh, which Triton has only through each vendor's library
        logits = (2 * tl.sigmoid(logits * (2 / SOFTCAP)) - 1) * SOFTCAP
    return logits


def _row_losses(
    logits: Tensor, labels: Tensor, softcap: float | None, gradient_scale: float | None
) -> Tensor:
    """Returns each row's loss. With a `gradient_scale`, also overwrites the logits with their gradient."""
    row_count, vocabulary = logits.shape
    losses = logits.new_empty(row_count, dtype=torch.float32)
    tile = Tile.for_width(vocabulary)
    programs = ceil_div(row_count, tile.rows)
    arguments = logits, labels, losses, row_count, gradient_scale or 0.0
    launch(
        _cross_entropy_rows,
        programs,
        tile,
        *arguments,
        SOFTCAP=float(softcap or 0),
        VOCABULARY=vocabulary,
        GRADIENT=gradient_scale is not None,
    )
    return losses


linear_cross_entropy = partial(chunked_loss, _row_losses)
