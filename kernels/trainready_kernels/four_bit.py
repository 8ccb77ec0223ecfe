"""Dequantises bitsandbytes' 4-bit weights into columns of a wider matrix."""

# mypy: allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainready_kernels import reference_passes
from trainready_kernels.launch import TILE_ELEMENTS, Tile, ceil_div, launch

_TILES = 4  # a program takes this many usual tiles, since each thread loads only four bytes


@triton.jit
def _dequantize(
    packed_ptr: tl.tensor, scales_ptr: tl.tensor, code_ptr: tl.tensor, out_ptr: tl.tensor,
    block_count: tl.tensor, out_stride: tl.tensor,
    BLOCKS_ACROSS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Dequantises one quantisation block in each row of the tile. A 32-bit word holds eight weights."""
    blocks = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None, None]
    words, places = tl.arange(0, COLUMNS // 8)[None, :, None], tl.arange(0, 8)[None, None, :]
    live = blocks < block_count
    word = tl.load(packed_ptr + blocks.to(tl.int64) * (COLUMNS // 8) + words, live, 0)
    # `places ^ 1`, because the first weight of each byte is its high nibble.
    values = tl.load(code_ptr + ((word >> ((places ^ 1) * 4)) & 15)) * tl.load(scales_ptr + blocks, live, 0.0)
    starts = (blocks // BLOCKS_ACROSS).to(tl.int64) * out_stride + blocks % BLOCKS_ACROSS * COLUMNS
    tl.store(out_ptr + starts + words * 8 + places, values, live)


def dequantize(packed: Tensor, scales: Tensor, code: Tensor, out: Tensor) -> None:
    """Computes `reference_passes.dequantize`, with the kernel if each row is a whole number of blocks."""
    block = out.numel() // len(scales)
    if out.shape[1] % block:  # a block runs on into the next row
        reference_passes.dequantize(packed, scales, code, out)
        return
    tile = Tile(_TILES * TILE_ELEMENTS // block, block)
    arguments = packed.flatten().view(torch.int32), scales, code, out, len(scales), out.stride(0)
    launch(
        _dequantize, ceil_div(len(scales), tile.rows), tile, *arguments, BLOCKS_ACROSS=out.shape[1] // block
    )
