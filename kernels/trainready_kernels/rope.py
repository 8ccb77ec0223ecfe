"""Rotary position embedding in Triton."""

# mypy: allow-untyped-decorators

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from trainready_kernels.arguments import check_rope
from trainready_kernels.launch import Tile, ceil_div, launch


# A row is one head of one token. The source's strides count rows, not elements: the compiler then knows their
# alignment without specialising on them, and one kernel serves q and k in any layout and at any length.
@triton.jit(
    do_not_specialize=[
        "row_count", "heads", "length", "table_rows", "batch_stride", "head_stride", "position_stride",
    ]
)  # fmt: skip
def _rope_rotate(
    x_ptr: tl.tensor, cos_ptr: tl.tensor, sin_ptr: tl.tensor, out_ptr: tl.tensor,
    row_count: tl.tensor, heads: tl.tensor, length: tl.tensor, table_rows: tl.tensor,
    batch_stride: tl.tensor, head_stride: tl.tensor, position_stride: tl.tensor, out_stride: tl.tensor,
    HALF: tl.constexpr, BACKWARD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token = rows.to(row_count.dtype) // heads  # in 32 bits where they suffice: 64-bit division is slow
    batch = token // length
    head, position = rows - token * heads, (token - batch * length).to(tl.int64)
    source_rows = batch.to(tl.int64) * batch_stride + head * head_stride + position * position_stride
    table_row = tl.where(token < table_rows, token, position)  # a table of one batch serves them all

    for start in range(0, HALF, COLUMNS // 2):  # the two halves share the tile's columns
        columns = start + tl.arange(0, COLUMNS // 2)[None, :]
        inside = (rows < row_count) & (columns < HALF)
        x1, x2 = load_halves(x_ptr + source_rows * (2 * HALF) + columns, inside, HALF)
        cos1, cos2 = load_halves(cos_ptr + table_row * (2 * HALF) + columns, inside, HALF)
        sin1, sin2 = load_halves(sin_ptr + table_row * (2 * HALF) + columns, inside, HALF)
        if BACKWARD:  # the transposed matrix
            sin1, sin2 = -sin2, -sin1
        out = out_ptr + token.to(tl.int64) * out_stride + head * (2 * HALF) + columns
        tl.store(out, x1 * cos1 - x2 * sin1, inside)
        tl.store(out + HALF, x2 * cos2 + x1 * sin2, inside)


@triton.jit
def load_halves(first: tl.tensor, inside: tl.tensor, HALF: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(first, inside, 0.0).to(tl.float32), tl.load(first + HALF, inside, 0.0).to(tl.float32)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, *, backward: bool) -> Tensor:
    _, heads, length, width = x.shape
    # Tokens before heads, as the projections write them and read their gradients.
    out = x.new_empty_strided(x.shape, (length * heads * width, width, heads * width, 1))
    _rotate_into(x, cos, sin, out, heads * width, backward)
    return out


def rotate(x: Tensor, cos: Tensor, sin: Tensor, out: Tensor, backward: bool) -> None:
    heads = torch.unflatten(x, 1, (-1, cos.shape[2])).transpose(0, 1)[None]
    _rotate_into(heads, cos.contiguous(), sin.contiguous(), out, out.stride(0), backward)


def _rotate_into(x: Tensor, cos: Tensor, sin: Tensor, out: Tensor, out_stride: int, backward: bool) -> None:
    batches, heads, length, width = x.shape
    if x.numel() == 0:
        return
    if x.stride(3) != 1 or any(stride % width for stride in x.stride()[:3]):
        x = x.contiguous()
    row_count = batches * length * heads
    strides = [stride // width for stride in x.stride()[:3]]
    tile = Tile.for_width(width)
    arguments = cos, sin, out, row_count, heads, length, len(cos) * length, *strides, out_stride
    programs = ceil_div(row_count, tile.rows)
    launch(_rope_rotate, programs, tile, x, *arguments, HALF=width // 2, BACKWARD=backward)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(x, cos, sin, backward=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotate(grad, cos, sin, backward=True), None, None


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    check_rope(q, k, cos, sin)
    cos, sin = cos.contiguous(), sin.contiguous()
    return _Rope.apply(q, cos, sin), _Rope.apply(k, cos, sin)  # type: ignore[no-untyped-call]
