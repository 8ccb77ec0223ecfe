"""The gated delta rule in Triton: its tiles, its buffers, and its launches."""

import functools
from dataclasses import dataclass, replace

import torch
import triton
from torch import Tensor

from trainready_kernels.delta_net import DeltaHeads, Packing, reference
from trainready_kernels.delta_net.rule_backward import (
    _gate_gradients,
    _pair_gradients,
    _query_key_gradients,
    _scan_backward,
)
from trainready_kernels.delta_net.rule_forward import PAIR_KINDS, _prepare_chunks, _scan
from trainready_kernels.launch import Tile, launch

HEAD_DIMS = (16, 32, 64, 128)


@dataclass(frozen=True)
class Tiles:
    """Each kernel's tile: its rows are a chunk's tokens, and its columns the part of a head taken at once."""

    prepare: Tile
    scan: Tile
    scan_backward: Tile
    pairs: Tile
    query_key: Tile
    values: int  # the columns of v that `query_key` takes at once

    @property
    def chunk(self) -> int:
        return self.prepare.rows


# On an H200, Qwen3.5-9B's layers take 98 ms with these for 16,384 tokens, forward and backward.
HOPPER_TILES = Tiles(
    prepare=Tile(64, 128, warps=4, stages=1),
    scan=Tile(64, 32, warps=4, stages=3),
    scan_backward=Tile(64, 32, warps=4, stages=3),
    pairs=Tile(64, 64, warps=4, stages=2),
    query_key=Tile(64, 32, warps=4, stages=3),
    values=64,
)
# These fit the shared memory of every GPU since Ampere. They take 124 ms on an H200.
NVIDIA_TILES = Tiles(
    prepare=Tile(32, 128, warps=2, stages=1),
    scan=Tile(32, 32, warps=4, stages=3),
    scan_backward=Tile(32, 32, warps=4, stages=3),
    pairs=Tile(32, 128, warps=2, stages=1),
    query_key=Tile(32, 32, warps=4, stages=3),
    values=32,
)
# These are not measured. They fit the registers and the LDS of AMD GPUs with matrix units.
SMALL_TILES = Tiles(
    prepare=Tile(32, 32, warps=4, stages=1),
    scan=Tile(32, 32, warps=8, stages=1),
    scan_backward=Tile(32, 32, warps=8, stages=1),
    pairs=Tile(32, 32, warps=4, stages=1),
    query_key=Tile(32, 32, warps=8, stages=1),
    values=32,
)
# RDNA 2 has none, and a matmul made of ordinary instructions needs more registers.
_NARROW = Tile(32, 16, warps=16, stages=1)
NO_MATRIX_UNITS_TILES = replace(SMALL_TILES, scan=_NARROW, scan_backward=_NARROW)
# These RDNA 3 chips have a smaller register file, and the backward scan would spill with SMALL_TILES.
_SMALL_REGISTER_FILE = ("gfx1102", "gfx1103", "gfx1150", "gfx1152", "gfx1153")


@functools.cache
def tiles_for(device: torch.device) -> Tiles:
    """Returns the tiles for the GPU that Triton compiles for. The argument only keys the cache."""
    if _is_interpreted():
        return SMALL_TILES
    target = triton.runtime.driver.active.get_current_target()
    if target.backend == "cuda" and target.arch >= 80:
        return HOPPER_TILES if target.arch == 90 else NVIDIA_TILES
    if str(target.arch).startswith(("gfx10", "gfx900", "gfx906", "gfx90c")):
        return NO_MATRIX_UNITS_TILES
    if target.arch in _SMALL_REGISTER_FILE:
        return replace(SMALL_TILES, scan_backward=_NARROW)
    return SMALL_TILES


def _is_interpreted() -> bool:
    return not isinstance(_scan, triton.JITFunction)


def has_kernels(qkv: Tensor, heads: DeltaHeads) -> bool:
    """Says whether the kernels take this case. The reference takes the others."""
    if _is_interpreted():  # Triton's interpreter cannot multiply bf16 matrices
        dtypes = [torch.float16, torch.float32]
    elif tiles_for(qkv.device) is NO_MATRIX_UNITS_TILES:  # these GPUs emulate bf16, and would spill registers
        dtypes = [torch.float16]
    else:  # fp32 would need twice the registers, and few matrix units multiply it exactly
        dtypes = [torch.float16, torch.bfloat16]
    return qkv.dtype in dtypes and heads.key_dim in HEAD_DIMS and heads.value_dim in HEAD_DIMS


def delta_rule(
    qkv: Tensor,
    gates: Tensor,
    heads: DeltaHeads,
    packing: Packing,
    out: Tensor,
    states: Tensor | None,
    for_backward: bool,
) -> list[Tensor]:
    if not has_kernels(qkv, heads):
        return reference.delta_rule(qkv, gates, heads, packing, out, states, for_backward)
    tiles = tiles_for(qkv.device)
    examples = len(packing.lengths)
    chunks = len(qkv) // tiles.chunk + examples
    slots = chunks * heads.value_heads
    pairs = qkv.new_empty(slots, PAIR_KINDS.value, tiles.chunk, tiles.chunk)
    log_decay = qkv.new_empty(slots, tiles.chunk, dtype=torch.float32)
    _launch(
        _prepare_chunks, slots, _at_most(tiles.prepare, heads.key_dim), qkv, heads,
        gates, heads.decay_rate, heads.decay_bias, pairs, log_decay, packing.boundaries, examples,
        gates.stride(0),
    )  # fmt: skip

    # The scan leaves alone what it is not asked for, so any tensor of the right dtype can stand in.
    chunk_states, updates = pairs, pairs
    if for_backward:
        chunk_states = qkv.new_empty(slots, heads.key_dim, heads.value_dim)
        updates = qkv.new_empty(out.shape)
    _launch_scan(
        _scan, tiles.scan, qkv, heads, packing,
        pairs, log_decay, out, log_decay if states is None else states, chunk_states, updates,
        packing.boundaries, out.stride(0), int(states is not None), int(for_backward),
    )  # fmt: skip
    return [pairs, log_decay, chunk_states, updates] if for_backward else []


def delta_rule_backward(
    qkv: Tensor, gates: Tensor, heads: DeltaHeads, packing: Packing, saved: list[Tensor], grad: Tensor
) -> None:
    if not has_kernels(qkv, heads):
        reference.delta_rule_backward(qkv, gates, heads, packing, saved, grad)
        return
    tiles = tiles_for(qkv.device)
    examples = len(packing.lengths)
    chunks = len(qkv) // tiles.chunk + examples
    pairs, log_decay, chunk_states, updates = saved
    query_key = _at_most(tiles.query_key, heads.key_dim)
    shares = 1 + heads.key_dim // query_key.columns
    grad_states = torch.empty_like(chunk_states)
    sums = log_decay.new_empty(len(pairs), shares, 2, tiles.chunk)
    _launch_scan(
        _scan_backward, tiles.scan_backward, qkv, heads, packing,
        pairs, log_decay, grad, grad_states, packing.boundaries, grad.stride(0),
    )  # fmt: skip
    _launch(
        _pair_gradients, len(pairs), _at_most(tiles.pairs, heads.value_dim), qkv, heads,
        pairs, log_decay, updates, grad, sums, packing.boundaries, examples, grad.stride(0), SHARES=shares,
    )  # fmt: skip
    programs = chunks * heads.key_heads * (shares - 1)
    _launch(
        _query_key_gradients, programs, query_key, qkv, heads,
        pairs, log_decay, chunk_states, updates, grad, grad_states, sums, packing.boundaries, examples,
        grad.stride(0), SHARES=shares, VALUES=min(tiles.values, heads.value_dim),
    )  # fmt: skip
    state_size = heads.key_dim * heads.value_dim
    launch(
        _gate_gradients, len(pairs), _at_most(Tile(tiles.chunk, 4096, warps=4), state_size), gates,
        heads.decay_rate, heads.decay_bias, log_decay, chunk_states, grad_states, sums,
        packing.boundaries, examples, gates.stride(0), heads.value_heads,
        STATE_SIZE=state_size, SHARES=shares,
    )  # fmt: skip


def _launch_scan(
    kernel: object, tile: Tile, qkv: Tensor, heads: DeltaHeads, packing: Packing, *arguments: object
) -> None:
    tile = _at_most(tile, heads.value_dim)
    programs = len(packing.lengths) * heads.value_heads * (heads.value_dim // tile.columns)
    _launch(kernel, programs, tile, qkv, heads, *arguments, STAGES=tile.stages)


def _launch(
    kernel: object,
    programs: int,
    tile: Tile,
    qkv: Tensor,
    heads: DeltaHeads,
    *arguments: object,
    **more: object,
) -> None:
    """Adds the arguments that the kernels with matmuls share."""
    layout = qkv.stride(0), heads.key_heads, heads.value_heads
    dims = {"KEY_DIM": heads.key_dim, "VALUE_DIM": heads.value_dim}
    launch(kernel, programs, tile, qkv, *arguments, *layout, **dims, **more)


def _at_most(tile: Tile, dim: int) -> Tile:
    return tile if tile.columns <= dim else replace(tile, columns=dim)
