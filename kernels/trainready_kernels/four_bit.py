"""Dequantises bitsandbytes' 4-bit weights into columns of a wider matrix."""

# mypy: allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainready_kernels import reference_passes
from trainready_kernels.launch import Tile, ceil_div, launch

_WORD_WEIGHTS = 8
_TILE = Tile.for_width(_WORD_WEIGHTS)


@triton.jit
def _dequantize(
    packed_ptr: tl.tensor, scales_ptr: tl.tensor, code_ptr: tl.tensor, out_ptr: tl.tensor,
    word_count: tl.tensor, out_stride: tl.tensor,
    BLOCK_WORDS: tl.constexpr, ROW_WORDS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Dequantises one 32-bit word in each row of the tile, so neighbouring threads store side by side."""
    words = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    places, live = tl.arange(0, COLUMNS)[None, :], words < word_count
    # `places ^ 1`, because the first weight of each byte is its high nibble.
    indices = (tl.load(packed_ptr + words, live, 0) >> ((places ^ 1) * 4)) & 15
    values = tl.load(code_ptr + indices) * tl.load(scales_ptr + words // BLOCK_WORDS, live, 0.0)
    starts = (words // ROW_WORDS).to(tl.int64) * out_stride + words % ROW_WORDS * COLUMNS
    tl.store(out_ptr + starts + places, values, live)


def dequantize(packed: Tensor, scales: Tensor, code: Tensor, out: Tensor) -> None:
    """Computes `reference_passes.dequantize`, with the kernel if each row is a whole number of blocks."""
    block = out.numel() // len(scales)
    if out.shape[1] % block:  # a block runs on into the next row
        reference_passes.dequantize(packed, scales, code, out)
        return
    words = packed.flatten().view(torch.int32)
    arguments = words, scales, code, out, len(words), out.stride(0)
    block_words, row_words = block // _WORD_WEIGHTS, out.shape[1] // _WORD_WEIGHTS
    programs = ceil_div(len(words), _TILE.rows)
    launch(_dequantize, programs, _TILE, *arguments, BLOCK_WORDS=block_words, ROW_WORDS=row_words)
