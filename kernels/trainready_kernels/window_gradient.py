"""The backward pass of attention within a sliding window, for heads so large that FlashAttention's is slow.

FlashAttention holds the gradients of k and v in registers, which leaves it tiny tiles at 256 dimensions. Here
one kernel stores the probabilities and the scores' gradient, and large matmuls then read them. Only the band
of tiles that the window reaches is stored, as [heads, blocks of queries, blocks back to the keys, tile].
"""

# mypy: allow-untyped-decorators

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from trainready_kernels.launch import (
    HOPPER_SHARED_BYTES,
    Tile,
    as_rows,
    ceil_div,
    launch,
    shared_memory_bytes,
)
from trainready_kernels.score_gradient import DEPTH, output_dots, scores_and_gradient


class _Tiles(NamedTuple):
    scores: Tile  # square; its side is the size of a block of tokens
    product: Tile  # a block of tokens, and some of a head's dimensions
    depth: int  # tokens of a product's other side at a time


_DEFAULT = _Tiles(Tile(64, 64, warps=8, stages=2), Tile(64, 64, warps=4, stages=2), 32)
_HOPPER = _Tiles(Tile(128, 128, warps=8, stages=4), Tile(128, 256, warps=8, stages=3), 64)


class Window(NamedTuple):
    """A token sees `size` tokens, itself included, but none before the start of its example."""

    positions: Tensor  # of each token within its example
    size: int
    scale: float  # of the scores


@triton.jit
def _first_keys(positions_ptr: tl.tensor, queries: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    return queries - tl.minimum(tl.load(positions_ptr + queries).to(tl.int32), WINDOW - 1)


@triton.jit
def _head_rows(
    x_ptr: tl.tensor, first: tl.tensor, head: tl.tensor, stride: tl.tensor, tokens: tl.tensor,
    DIM: tl.constexpr, COUNT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Points at one head of consecutive tokens. Past the end it repeats the last, which beats masking."""
    own = tl.minimum(tl.arange(0, COUNT), tokens - 1 - first)
    return x_ptr + first.to(tl.int64) * stride + head * DIM + own * stride


@triton.jit(do_not_specialize=["tokens", "first_head"])
def _band_gradient(
    q_ptr: tl.tensor, grad_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, log_sums_ptr: tl.tensor,
    dots_ptr: tl.tensor, positions_ptr: tl.tensor, probabilities_ptr: tl.tensor, grad_scores_ptr: tl.tensor,
    tokens: tl.tensor, first_head: tl.tensor, q_stride: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor,
    scale: tl.tensor, HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr,
    SPAN: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes one tile of both bands, unless all its keys are hidden. Such a tile is never read."""
    tile, blocks = tl.program_id(0), tl.cdiv(tokens, ROWS)
    head, first_query = first_head + tile // (SPAN * blocks), tile // SPAN % blocks * ROWS
    first_key = first_query - tile % SPAN * COLUMNS
    if first_key + COLUMNS > _first_keys(positions_ptr, first_query, WINDOW):
        scores, grad = scores_and_gradient(
            _head_rows(q_ptr, first_query, head, q_stride, tokens, DIM, ROWS),
            _head_rows(grad_ptr, first_query, head, HEADS * DIM, tokens, DIM, ROWS),
            _head_rows(k_ptr, first_key, head // GROUP, k_stride, tokens, DIM, COLUMNS),
            _head_rows(v_ptr, first_key, head // GROUP, v_stride, tokens, DIM, COLUMNS),
            DIM, DEPTH, ROWS, COLUMNS,
        )  # fmt: skip
        queries, keys = first_query + tl.arange(0, ROWS), first_key + tl.arange(0, COLUMNS)[None, :]
        own = tl.minimum(queries, tokens - 1)
        first_keys = tl.where(queries < tokens, _first_keys(positions_ptr, own, WINDOW), queries + 1)
        visible = (keys >= first_keys[:, None]) & (keys <= queries[:, None])
        log_sums, dots = tl.load(log_sums_ptr + head * tokens + own), tl.load(dots_ptr + own * HEADS + head)
        probabilities = tl.exp(tl.where(visible, scores * scale - log_sums[:, None], -float("inf")))
        start = tile.to(tl.int64) * (ROWS * COLUMNS)
        places = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        tl.store(probabilities_ptr + start + places, probabilities)
        tl.store(grad_scores_ptr + start + places, probabilities * (grad - dots[:, None]))


@triton.jit(do_not_specialize=["tokens", "first_head"])
def _band_product(
    band_ptr: tl.tensor, x_ptr: tl.tensor, out_ptr: tl.tensor, positions_ptr: tl.tensor, tokens: tl.tensor,
    first_head: tl.tensor, x_stride: tl.tensor, out_stride: tl.tensor, scale: tl.tensor,
    TRANSPOSED: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr,
    SPAN: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Multiplies the band by x of the keys. Transposed, x is of the queries, and a group's heads add up."""
    blocks, parts = tl.cdiv(tokens, ROWS), DIM // COLUMNS
    columns = tl.program_id(0) % parts * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    block, own_head = tl.program_id(0) // parts % blocks, tl.program_id(0) // (parts * blocks)
    rows, depths = tl.arange(0, ROWS)[:, None], tl.arange(0, DEPTH)[None, :]
    if TRANSPOSED:
        out_head, places, tiles = first_head // GROUP + own_head, depths * ROWS + rows, 0
        for later in range(SPAN):  # counts the blocks of queries that see some of these keys
            query = (block + later) * ROWS
            first_key = _first_keys(positions_ptr, tl.minimum(query, tokens - 1), WINDOW)
            tiles += ((query < tokens) & (first_key < (block + 1) * ROWS)).to(tl.int32)
        steps = tiles * (ROWS // DEPTH) * GROUP
    else:
        out_head, places = first_head + own_head, rows * ROWS + depths
        steps = (block + 1 - _first_keys(positions_ptr, block * ROWS, WINDOW) // ROWS) * (ROWS // DEPTH)

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(steps):
        within = step % (ROWS // DEPTH) * DEPTH
        if TRANSPOSED:
            head, back = own_head * GROUP + step // (ROWS // DEPTH) % GROUP, step // (ROWS // DEPTH * GROUP)
            tile, start = (head * blocks + block + back) * SPAN + back, within * ROWS
            x_head, first = first_head + head, (block + back) * ROWS + within
        else:
            back = step // (ROWS // DEPTH)
            tile, start = (own_head * blocks + block) * SPAN + back, within
            x_head, first = out_head // GROUP, (block - back) * ROWS + within
        band = tl.load(band_ptr + tile.to(tl.int64) * (ROWS * ROWS) + start + places)
        x_rows = _head_rows(x_ptr, first, x_head, x_stride, tokens, DIM, DEPTH)
        total = tl.dot(band, tl.load(x_rows[:, None] + columns), total)
    out_rows = _head_rows(out_ptr, block * ROWS, out_head, out_stride, tokens, DIM, ROWS)
    tl.store(out_rows[:, None] + columns, total * scale, block * ROWS + rows < tokens)


def window_gradient(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_sums: Tensor, grad: Tensor, window: Window, at_once: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of q, k and v, which like `out` and its `grad` are [tokens, heads, dim].

    `log_sums` is the fp32 log-sum-exp of the scaled scores, as [heads, tokens]. The bands hold `at_once`
    KV heads at a time.
    """
    (tokens, heads, dim), kv_heads = q.shape, k.shape[1]
    tiles = _HOPPER if shared_memory_bytes(q.device) > HOPPER_SHARED_BYTES else _DEFAULT
    assert dim % tiles.product.columns == 0 and log_sums.shape == (heads, tokens)
    side, group, grad = tiles.scores.rows, heads // kv_heads, grad.contiguous()
    blocks, span = ceil_div(tokens, side), 1 + ceil_div(window.size - 1, side)
    probabilities, grad_scores = q.new_empty(2, at_once * group, blocks, span, side, side)
    grad_q, grad_k, grad_v = (x.new_empty(x.shape) for x in (q, k, v))
    q, k, v = (as_rows(x.flatten(1)) for x in (q, k, v))
    sums = log_sums.contiguous(), output_dots(out, grad)
    sizes = {"GROUP": group, "DIM": dim, "WINDOW": window.size, "SPAN": span}
    products = (
        (grad_scores, k, grad_q, window.scale),
        (grad_scores, q, grad_k, window.scale),
        (probabilities, grad, grad_v, 1),
    )
    for start in range(0, kv_heads, at_once):
        count, places = min(at_once, kv_heads - start), (tokens, start * group)
        launch(
            _band_gradient, count * group * blocks * span, tiles.scores,
            q, grad, k, v, *sums, window.positions, probabilities, grad_scores, *places,
            q.stride(0), k.stride(0), v.stride(0), float(window.scale), HEADS=heads, DEPTH=DEPTH, **sizes,
        )  # fmt: skip
        for band, x, result, factor in products:
            transposed = result is not grad_q
            programs = count * (1 if transposed else group) * blocks * (dim // tiles.product.columns)
            launch(
                _band_product, programs, tiles.product,
                band, x, result, window.positions, *places, x.stride(0), result.stride(0), float(factor),
                TRANSPOSED=transposed, DEPTH=tiles.depth, **sizes,
            )  # fmt: skip
    return grad_q, grad_k, grad_v
