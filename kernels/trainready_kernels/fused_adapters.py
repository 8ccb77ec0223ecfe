"""LoRA's low-rank matmuls, fused into the kernels that already read the activations.

The backward kernels accumulate with atomics, as fused attention does, so the last bits vary from run to run.
"""

# mypy: allow-untyped-decorators

import math
from collections.abc import Iterable

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainready_kernels import Activation
from trainready_kernels.adapters import Adapters, LoraOps
from trainready_kernels.launch import Tile, ceil_div, launch, shared_memory_bytes
from trainready_kernels.matmul import has_matrix_units
from trainready_kernels.swiglu import value_and_slope

MAX_RANK = 32  # beyond it the sums no longer fit in registers
_STRIP_COLUMNS, _STRIP_ROWS = 512, 256  # a program's share of a matrix, forward and backward
_LARGE_SHARED_MEMORY = 160 * 2**10
# Each pair is a default tile, and one tuned on Hopper for a low rank and much shared memory.
_FORWARD = Tile(64, 64, warps=4, stages=2), Tile(64, 64, warps=4, stages=3)
_BACKWARD = Tile(32, 64, warps=4, stages=2), Tile(64, 128, warps=4, stages=3)
_GLU_BACKWARD = Tile(32, 32, warps=4, stages=1), Tile(64, 64, warps=4, stages=3)


@triton.jit(do_not_specialize=["row_count"])
def _fill_and_lora_down(
    source_ptr: tl.tensor, a_ptr: tl.tensor, x_ptr: tl.tensor, partials_ptr: tl.tensor,
    row_count: tl.tensor, source_stride: tl.tensor, a_stride: tl.tensor,
    ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, PADDING: tl.constexpr, LANES: tl.constexpr,
    STRIPS: tl.constexpr, TILES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Fills x with the GLU of the source, or with a copy. Each strip of columns stores a partial x·Aᵀ."""
    rows = (tl.program_id(0) // STRIPS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    strip, live, lanes = tl.program_id(0) % STRIPS, rows < row_count, tl.arange(0, LANES)[None, :]
    source_ptr, x_ptr = source_ptr + rows * source_stride, x_ptr + rows * (WIDTH + PADDING)
    xa = tl.zeros((ROWS, LANES), tl.float32)
    for tile in range(TILES):
        columns = (strip * TILES + tile) * COLUMNS + tl.arange(0, COLUMNS)
        inside = live & (columns < WIDTH)[None, :]
        x = tl.load(source_ptr + columns[None, :], inside, 0.0)
        a = tl.load(a_ptr + lanes * a_stride + columns[:, None], (columns < WIDTH)[:, None], 0.0)
        if ACTIVATION is not None:
            gate, up = x.to(tl.float32), tl.load(source_ptr + WIDTH + columns[None, :], inside, 0.0)
            activated, _ = value_and_slope(_pin(gate, live), ACTIVATION)
            x = (activated * up.to(tl.float32)).to(a.dtype)
        tl.store(x_ptr + columns[None, :], x, inside)
        xa = tl.dot(x, a, xa)
    tl.store(partials_ptr + (rows * STRIPS + strip) * LANES + lanes, xa, live)


@triton.jit(do_not_specialize=["row_count"])
def _add_partials(
    partials_ptr: tl.tensor, xa_ptr: tl.tensor, padding_ptr: tl.tensor, row_count: tl.tensor,
    x_stride: tl.tensor, STRIPS: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Sums the strips' partial x·Aᵀ in a fixed order, so that a forward pass always gives the same bits."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    in_xa, xa = (rows < row_count) & (columns < LANES), tl.zeros((ROWS, COLUMNS), tl.float32)
    for strip in tl.range(STRIPS, loop_unroll_factor=8):
        xa += tl.load(partials_ptr + (rows * STRIPS + strip) * LANES + columns, in_xa, 0.0)
    tl.store(xa_ptr + rows * LANES + columns, xa, in_xa)
    tl.store(padding_ptr + rows * x_stride + columns, xa, rows < row_count)


@triton.jit(do_not_specialize=["row_count"])
def _lora_up_backward(
    grad_ptr: tl.tensor, xa_ptr: tl.tensor, b_ptr: tl.tensor, b_grad_ptr: tl.tensor, sums_ptr: tl.tensor,
    row_count: tl.tensor, width: tl.tensor,
    grad_stride: tl.tensor, xa_stride: tl.tensor, b_stride: tl.tensor, sums_stride: tl.tensor,
    DIVISOR: tl.constexpr,
    RANK: tl.constexpr, LANES: tl.constexpr, TILES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Computes grad·B and B's gradient. `DIVISOR` divides the width and the strides of `grad` and `b`."""
    if DIVISOR < 16:
        # Triton notices only multiples of 16. Otherwise it loads element by element, which spills on RDNA 3.
        width = width // DIVISOR * DIVISOR
        grad_stride = grad_stride // DIVISOR * DIVISOR
        b_stride = b_stride // DIVISOR * DIVISOR
    columns, lanes = _strip_columns(width, COLUMNS), tl.arange(0, LANES)[None, :]
    in_b = (columns < width)[:, None] & (lanes < RANK)
    b = tl.load(b_ptr + columns[:, None] * b_stride + lanes, in_b, 0.0)
    b_grad = tl.zeros((COLUMNS, LANES), tl.float32)
    for tile in range(TILES):
        rows = _strip_rows(tile, width, TILES, ROWS, COLUMNS)
        inside, in_xa = (rows < row_count) & (columns < width)[None, :], (rows < row_count) & (lanes < RANK)
        grad = tl.load(grad_ptr + rows * grad_stride + columns[None, :], inside, 0.0)
        b_grad = tl.dot(tl.trans(grad), tl.load(xa_ptr + rows * xa_stride + lanes, in_xa, 0.0), b_grad)
        tl.atomic_add(sums_ptr + rows * sums_stride + lanes, tl.dot(grad, b), in_xa, sem="relaxed")
    tl.atomic_add(b_grad_ptr + columns[:, None] * RANK + lanes, b_grad, in_b, sem="relaxed")


@triton.jit(do_not_specialize=["row_count"])
def _glu_lora_backward(
    gate_ptr: tl.tensor, grad_ptr: tl.tensor, xa_ptr: tl.tensor, grad_xa_ptr: tl.tensor, b_ptr: tl.tensor,
    gate_b_grad_ptr: tl.tensor, up_b_grad_ptr: tl.tensor, a_grad_ptr: tl.tensor, sums_ptr: tl.tensor,
    row_count: tl.tensor, gate_stride: tl.tensor, grad_xa_stride: tl.tensor, b_stride: tl.tensor,
    scale: tl.tensor, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, PADDING: tl.constexpr,
    RANK: tl.constexpr, LANES: tl.constexpr, TILES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Does `LoraOps.glu_lora_backward` in one pass. In each matrix, up's part follows gate's."""
    columns, lanes = _strip_columns(WIDTH, COLUMNS), tl.arange(0, LANES)[None, :]
    in_b, b_ptr = (columns < WIDTH)[:, None] & (lanes < RANK), b_ptr + columns[:, None] * b_stride + lanes
    gate_b, up_b = tl.load(b_ptr, in_b, 0.0), tl.load(b_ptr + WIDTH * b_stride + RANK, in_b, 0.0)
    gate_b_grad = tl.zeros((COLUMNS, LANES), tl.float32)
    up_b_grad, a_grad = gate_b_grad, gate_b_grad
    for tile in range(TILES):
        rows = _strip_rows(tile, WIDTH, TILES, ROWS, COLUMNS)
        live = rows < row_count
        inside, in_xa = live & (columns < WIDTH)[None, :], live & (lanes < RANK)
        gates, in_padded = gate_ptr + rows * gate_stride + columns[None, :], rows * PADDING + lanes
        gate = tl.load(gates, inside, 0.0).to(tl.float32)
        up = tl.load(gates + WIDTH, inside, 0.0).to(tl.float32)
        grad = tl.load(grad_ptr + rows * WIDTH + columns[None, :], inside, 0.0).to(tl.float32)
        gate_xa = tl.load(xa_ptr + in_padded, in_xa, 0.0)
        up_xa = tl.load(xa_ptr + RANK + in_padded, in_xa, 0.0)
        grad_xa = tl.load(grad_xa_ptr + rows * grad_xa_stride + lanes, in_xa, 0.0)

        activated, slope = value_and_slope(_pin(gate, live), ACTIVATION)
        grad_gate = (grad * up * slope).to(up_b.dtype)
        grad_up, mixed = (grad * activated).to(up_b.dtype), (activated * up).to(up_b.dtype)
        tl.store(gates, grad_gate, inside)
        tl.store(gates + WIDTH, grad_up, inside)

        up_b_grad = tl.dot(tl.trans(grad_up), up_xa, up_b_grad)
        a_grad = tl.dot(tl.trans(mixed), grad_xa, a_grad)
        tl.atomic_add(sums_ptr + RANK + in_padded, tl.dot(grad_up, up_b), in_xa, sem="relaxed")
        gate_b_grad = tl.dot(tl.trans(grad_gate), gate_xa, gate_b_grad)
        tl.atomic_add(sums_ptr + in_padded, tl.dot(grad_gate, gate_b), in_xa, sem="relaxed")
    tl.atomic_add(gate_b_grad_ptr + columns[:, None] * RANK + lanes, gate_b_grad, in_b, sem="relaxed")
    tl.atomic_add(up_b_grad_ptr + columns[:, None] * RANK + lanes, up_b_grad, in_b, sem="relaxed")
    tl.atomic_add(a_grad_ptr + lanes * WIDTH + columns[:, None], a_grad * scale, in_b, sem="relaxed")


@triton.jit
def _pin(x: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Returns x unchanged. Without this, Triton recomputes what follows for each matmul, and spills."""
    return tl.where(live, x, 0.0)


@triton.jit
def _strip_columns(width: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.program_id(0) % ((width - 1) // COLUMNS + 1) * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def _strip_rows(
    tile: tl.tensor, width: tl.tensor, TILES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Returns a tile's rows. Neighbouring programs start at different tiles, so atomics collide less."""
    first = (tl.program_id(0) // ((width - 1) // COLUMNS + 1)).to(tl.int64) * TILES
    return (first + (tile + tl.program_id(0)) % TILES) * ROWS + tl.arange(0, ROWS)[:, None]


def can_fuse(architecture: str, dtype: torch.dtype, rank: int, widths: Iterable[int]) -> bool:
    """Whether the kernels can run: they need matrix units, and rows that can be loaded as vectors."""
    aligned = all(size % 8 == 0 for size in (rank, *widths))
    return has_matrix_units(architecture) and aligned and dtype.itemsize == 2 and rank <= MAX_RANK


class FusedLoraOps(LoraOps):
    """The fused operations. Layers without an adapter fall back to the unfused ones."""

    fused = True

    def copy_lora_down(self, source: Tensor, adapters: Adapters, x: Tensor) -> Tensor:
        if not adapters.b_grads:
            return super().copy_lora_down(source, adapters, x)
        return _lora_down(source, None, adapters, x)

    def glu_lora_down(self, gate_up: Tensor, activation: Activation, adapters: Adapters, x: Tensor) -> Tensor:
        if not adapters.b_grads:
            return super().glu_lora_down(gate_up, activation, adapters, x)
        return _lora_down(gate_up, activation, adapters, x)

    def lora_up_backward(self, adapters: Adapters, grad: Tensor, xa: Tensor) -> None:
        sums = grad.new_zeros(len(grad), len(adapters.a), dtype=torch.float32)
        for total, rows, columns in adapters.b_grads:
            matrices = grad[:, rows], xa[:, columns], adapters.b[rows, columns], total, sums[:, columns]
            strides = grad.stride(0), xa.stride(0), adapters.b.stride(0), sums.stride(0)
            sizes = len(grad), len(total), *strides
            divisor = math.gcd(16, len(total), grad.stride(0), adapters.b.stride(0))
            _over_strips(_lora_up_backward, _BACKWARD, total, *matrices, *sizes, DIVISOR=divisor)
        self.passes.copy(sums, adapters.grad_xa(grad))

    def glu_lora_backward(
        self,
        gate_up: Tensor,
        activation: Activation,
        grad: Tensor,
        in_proj: Adapters,
        xa: Tensor,
        out_proj: Adapters,
        grad_out: Tensor,
    ) -> None:
        ranks = [total.shape[1] for total, _, _ in (*in_proj.b_grads, *out_proj.b_grads)]
        if len(ranks) != 3 or len(set(ranks)) > 1:  # the kernel takes gate, up and down, all of one rank
            super().glu_lora_backward(gate_up, activation, grad, in_proj, xa, out_proj, grad_out)
            return
        (gate_total, *_), (up_total, *_) = in_proj.b_grads
        sums, grad_xa = torch.zeros_like(xa, dtype=torch.float32), out_proj.grad_xa(grad_out)
        _over_strips(
            _glu_lora_backward, _GLU_BACKWARD, gate_total,
            gate_up, grad, xa, grad_xa, in_proj.b, gate_total, up_total, out_proj.a_grad, sums,
            len(grad), gate_up.stride(0), grad_xa.stride(0), in_proj.b.stride(0), float(out_proj.scale),
            ACTIVATION=activation, WIDTH=grad.shape[1], PADDING=xa.shape[1],
        )  # fmt: skip
        self.passes.copy(sums, in_proj.grad_xa(gate_up))


def _lora_down(source: Tensor, activation: Activation | None, adapters: Adapters, x: Tensor) -> Tensor:
    (padding, width), lanes = adapters.a.shape, _lanes(len(adapters.a_grad))
    tile, rows, strips = _choose_tile(_FORWARD, x, lanes), len(x), ceil_div(width, _STRIP_COLUMNS)
    partials, xa = x.new_empty(rows, strips, lanes, dtype=torch.float32), x.new_empty(rows, lanes)
    launch(
        _fill_and_lora_down, strips * ceil_div(rows, tile.rows), tile,
        source, adapters.a, x, partials, rows, source.stride(0), adapters.a.stride(0), ACTIVATION=activation,
        WIDTH=width, PADDING=padding, LANES=lanes, STRIPS=strips, TILES=_STRIP_COLUMNS // tile.columns,
    )  # fmt: skip
    tile, arguments = Tile(8, padding, warps=4), (partials, xa, adapters.xa(x), rows, x.stride(0))
    launch(_add_partials, ceil_div(rows, tile.rows), tile, *arguments, STRIPS=strips, LANES=lanes)
    return xa


def _over_strips(
    kernel: object,
    tiles: tuple[Tile, Tile],
    b_grad: Tensor,
    first: Tensor,
    *rest: object,
    **constants: object,
) -> None:
    """Launches a backward kernel with one program for each strip of rows and tile of columns."""
    width, rank = b_grad.shape
    tile = _choose_tile(tiles, first, rank)
    programs = ceil_div(len(first), _STRIP_ROWS) * ceil_div(width, tile.columns)
    sizes = {"RANK": rank, "LANES": _lanes(rank), "TILES": _STRIP_ROWS // tile.rows}
    launch(kernel, programs, tile, first, *rest, **sizes, **constants)


def _choose_tile(tiles: tuple[Tile, Tile], tensor: Tensor, rank: int) -> Tile:
    default, tuned = tiles
    return tuned if rank <= 16 and shared_memory_bytes(tensor.device) > _LARGE_SHARED_MEMORY else default


def _lanes(rank: int) -> int:
    """Rounds a rank up to a size that the matrix units take."""
    return max(16, 1 << (rank - 1).bit_length())
