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


@triton.jit
def _own_product(
    tokens: tl.tensor, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns this program's head among those of the launch, its block of tokens, and its dimensions."""
    program, blocks, parts = tl.program_id(0), tl.cdiv(tokens, ROWS), DIM // COLUMNS
    columns = program % parts * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return program // (parts * blocks), program // parts % blocks, columns


@triton.jit(do_not_specialize=["tokens", "first_head"])
def _band_times_keys(
    band_ptr: tl.tensor, k_ptr: tl.tensor, out_ptr: tl.tensor, positions_ptr: tl.tensor, tokens: tl.tensor,
    first_head: tl.tensor, k_stride: tl.tensor, out_stride: tl.tensor, scale: tl.tensor,
    GROUP: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr, SPAN: tl.constexpr, DEPTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes band·k for one block of queries of one head."""
    band_head, block, columns = _own_product(tokens, DIM, ROWS, COLUMNS)
    head, blocks, steps_in_tile = first_head + band_head, tl.cdiv(tokens, ROWS), ROWS // DEPTH
    rows, depths = tl.arange(0, ROWS)[:, None], tl.arange(0, DEPTH)[None, :]
    key_blocks = block + 1 - _first_keys(positions_ptr, block * ROWS, WINDOW) // ROWS

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(key_blocks * steps_in_tile):  # one flat loop, so that Triton pipelines all loads
        back, key = step // steps_in_tile, step % steps_in_tile * DEPTH
        tile = (band_head * blocks + block) * SPAN + back
        band = tl.load(band_ptr + tile.to(tl.int64) * (ROWS * ROWS) + key + (rows * ROWS + depths))
        k_rows = _head_rows(k_ptr, (block - back) * ROWS + key, head // GROUP, k_stride, tokens, DIM, DEPTH)
        total = tl.dot(band, tl.load(k_rows[:, None] + columns), total)
    out_rows = _head_rows(out_ptr, block * ROWS, head, out_stride, tokens, DIM, ROWS)
    tl.store(out_rows[:, None] + columns, total * scale, block * ROWS + rows < tokens)


@triton.jit(do_not_specialize=["tokens", "first_head"])
def _band_times_queries(
    band_ptr: tl.tensor, x_ptr: tl.tensor, out_ptr: tl.tensor, positions_ptr: tl.tensor, tokens: tl.tensor,
    first_head: tl.tensor, x_stride: tl.tensor, out_stride: tl.tensor, scale: tl.tensor,
    GROUP: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr, SPAN: tl.constexpr, DEPTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes bandᵀ·x for one block of keys, summed over a group of heads. x is q or the output's gradient."""
    band_kv_head, block, columns = _own_product(tokens, DIM, ROWS, COLUMNS)
    blocks, steps_in_tile = tl.cdiv(tokens, ROWS), ROWS // DEPTH
    rows, depths = tl.arange(0, ROWS)[:, None], tl.arange(0, DEPTH)[None, :]
    query_blocks = 0  # that see some of these keys
    for later in range(SPAN):
        first_query = (block + later) * ROWS
        first_key = _first_keys(positions_ptr, tl.minimum(first_query, tokens - 1), WINDOW)
        query_blocks += ((first_query < tokens) & (first_key < (block + 1) * ROWS)).to(tl.int32)

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(query_blocks * GROUP * steps_in_tile):
        ahead, query = step // (GROUP * steps_in_tile), step % steps_in_tile * DEPTH
        band_head = band_kv_head * GROUP + step // steps_in_tile % GROUP
        tile = (band_head * blocks + block + ahead) * SPAN + ahead
        band = tl.load(band_ptr + tile.to(tl.int64) * (ROWS * ROWS) + query * ROWS + (depths * ROWS + rows))
        first = (block + ahead) * ROWS + query
        x_rows = _head_rows(x_ptr, first, first_head + band_head, x_stride, tokens, DIM, DEPTH)
        total = tl.dot(band, tl.load(x_rows[:, None] + columns), total)
    kv_head = first_head // GROUP + band_kv_head
    out_rows = _head_rows(out_ptr, block * ROWS, kv_head, out_stride, tokens, DIM, ROWS)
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
    products = (  # each ends with how many heads its result has for a KV head
        (_band_times_keys, grad_scores, k, grad_q, window.scale, group),
        (_band_times_queries, grad_scores, q, grad_k, window.scale, 1),
        (_band_times_queries, probabilities, grad, grad_v, 1, 1),
    )
    for start in range(0, kv_heads, at_once):
        count, places = min(at_once, kv_heads - start), (tokens, start * group)
        launch(
            _band_gradient, count * group * blocks * span, tiles.scores,
            q, grad, k, v, *sums, window.positions, probabilities, grad_scores, *places,
            q.stride(0), k.stride(0), v.stride(0), float(window.scale), HEADS=heads, DEPTH=DEPTH, **sizes,
        )  # fmt: skip
        for kernel, band, x, result, factor, result_heads in products:
            launch(
                kernel, count * result_heads * blocks * (dim // tiles.product.columns), tiles.product,
                band, x, result, window.positions, *places, x.stride(0), result.stride(0), float(factor),
                DEPTH=tiles.depth, **sizes,
            )  # fmt: skip
    return grad_q, grad_k, grad_v
