"""Divides a matrix into tiles, and launches a kernel on its tensors' device."""

# mypy: allow-untyped-decorators

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# Counted in threads, because a warp is 64 wide on gfx9 and 32 elsewhere. A tile gives each thread eight
# elements: one 16-byte load of a 16-bit type.
THREADS = 512
TILE_ELEMENTS = 8 * THREADS
# Narrow tiles leave few idle threads at widths such as 14,336, which is 3.5 times 4,096.
NARROW_COLUMNS = 512
HOPPER_SHARED_BYTES = 200 * 2**10  # a GPU with more shared memory gets the matmul tiles tuned on Hopper
_COMPILER_THREADS = 8
_only_compiling = ContextVar("only_compiling", default=False)


@dataclass(frozen=True)
class Tile:
    """The block that one program works on. It depends only on the width, so new row counts never compile."""

    rows: int
    columns: int
    warps: int | None = None  # or as many as make THREADS
    stages: int | None = None  # Triton's `num_stages`

    @classmethod
    @functools.cache
    def for_width(cls, width: int, max_columns: int = TILE_ELEMENTS) -> "Tile":
        columns = min(1 << (max(width, 1) - 1).bit_length(), max_columns)
        return cls(TILE_ELEMENTS // columns, columns)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def as_rows(tensor: Tensor) -> Tensor:
    """Returns the tensor as a matrix with contiguous rows. It copies only if the strides demand that."""
    matrix = tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def launch(
    kernel: Any, programs: int, tile: Tile, first: Tensor, *arguments: object, **constants: object
) -> None:
    """Runs the kernel on the device of `first`, its first argument, unless that tensor is empty."""
    if first.numel() == 0:
        return
    device = first.device
    compiled = isinstance(kernel, triton.JITFunction)
    if compiled:
        _refuse_cpu(device)
    # Triton launches on the current GPU, wherever the tensors are.
    gpus = None if device.index is None else getattr(torch, device.type)
    switch = gpus.device(device) if gpus and gpus.current_device() != device.index else nullcontext()
    with switch:
        options: dict[str, int] = {}
        if compiled:  # Triton 3.9 warns unless told whether to fuse multiplications with additions
            options = {"num_warps": tile.warps or THREADS // _warp_size(device), "enable_fp_fusion": True}
            if tile.stages:
                options["num_stages"] = tile.stages
        constants |= {"ROWS": tile.rows, "COLUMNS": tile.columns, **options}
        if not _only_compiling.get():
            kernel[(programs,)](first, *arguments, **constants)
        elif compiled:
            kernel.warmup(first, *arguments, grid=(programs,), **constants)


def precompile(work: Callable[[], object]) -> None:
    """Compiles the kernels that `work` launches, side by side. None of them runs, so the results are garbage.

    This only saves time. A kernel that fails here is compiled again at its launch, which raises the error.
    """
    if not hasattr(triton, "AsyncCompileMode"):  # new in Triton 3.5
        return

    def compile_all() -> None:
        _only_compiling.set(True)
        with (
            suppress(Exception),
            ThreadPoolExecutor(_COMPILER_THREADS) as threads,
            triton.AsyncCompileMode(threads),
            torch.autograd.set_multithreading_enabled(False),  # autograd's own thread has another context
        ):
            work()

    copy_context().run(compile_all)  # which also discards the mode that Triton leaves on after an error


def _refuse_cpu(device: torch.device) -> None:
    if device.type == "cpu":
        raise ValueError(
            "the Triton kernels take CPU tensors only if TRITON_INTERPRET=1 is set before import"
        )


def launch_over_tiles(kernel: Any, *matrices: Tensor, **constants: object) -> None:
    """Launches an elementwise kernel, whose arguments are the matrices, their common shape and strides."""
    row_count, width = matrices[0].shape
    tile = Tile.for_width(width, NARROW_COLUMNS)
    programs = ceil_div(row_count, tile.rows) * ceil_div(width, tile.columns)
    strides = [matrix.stride(0) for matrix in matrices]
    launch(kernel, programs, tile, matrices[0], *matrices[1:], row_count, width, *strides, **constants)


@triton.jit
def own_tile(width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the row and column indices of this program's tile, for a kernel of `launch_over_tiles`."""
    tiles_across = (width - 1) // COLUMNS + 1
    rows = (tl.program_id(0) // tiles_across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = (tl.program_id(0) % tiles_across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    return rows[:, None], columns[None, :]


@functools.cache
def shared_memory_bytes(device: torch.device) -> int:
    """Returns the most shared memory that one program may use."""
    if device.type == "cpu":
        return 0
    return int(triton.runtime.driver.active.utils.get_device_properties(device.index or 0)["max_shared_mem"])


@functools.cache
def _warp_size(current_device: torch.device) -> int:
    """Returns the current device's warp size. The argument only keys the cache."""
    return int(triton.runtime.driver.active.get_current_target().warp_size)
