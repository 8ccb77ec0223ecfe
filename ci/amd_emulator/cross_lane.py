"""Instructions that move values between the lanes of a wave. A row is 16 lanes."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from .arrays import I64, U64, Array
from .assembly import Instruction
from .errors import Unsupported
from .registry import executes
from .state import Waves

_DPP_PATTERNS = {
    "quad_perm", "row_shl", "row_shr", "row_ror", "row_xmask", "row_share", "row_bcast",
    "row_mirror", "row_half_mirror",
}  # fmt: skip
DPP_MODIFIERS = _DPP_PATTERNS | {"row_mask", "bank_mask", "bound_ctrl"}
_NO_LANE = -1


def _from_lanes(waves: Waves, value: Array, sources: Array) -> Array:
    """Gives each lane the value in the lane that `sources` names for it."""
    return np.take_along_axis(waves.in_every_lane(value), waves.in_every_lane(sources).astype(I64), 1)


def apply_dpp(waves: Waves, value: Array, modifiers: dict[str, Any]) -> tuple[Array, Array]:
    """Shuffles a vector instruction's first source. Also gives the lanes that write a result.

    A lane without a source, or with an inactive one, reads zero under `bound_ctrl`, and otherwise is off.
    """
    (pattern,) = modifiers.keys() & _DPP_PATTERNS
    lane = waves.lane
    sources = _dpp_sources(lane, pattern, modifiers[pattern])
    has_source = (sources != _NO_LANE) & _from_lanes(waves, waves.active, sources)
    row_enabled = (modifiers["row_mask"] >> (lane // 16)) & 1 == 1
    bank_enabled = (modifiers["bank_mask"] >> (lane // 4 % 4)) & 1 == 1
    writing = waves.active & row_enabled & bank_enabled
    if "bound_ctrl" not in modifiers:
        writing &= has_source
    return np.where(has_source, _from_lanes(waves, value, sources), 0), writing


def _dpp_sources(lane: Array, pattern: str, argument: Any) -> Array:
    row_start, place = lane & ~15, lane & 15
    match pattern:
        case "row_bcast" if argument == 15:
            return row_start - 1
        case "row_bcast":
            return np.where(lane > 31, 31, _NO_LANE)
        case "quad_perm":
            place = (place & ~3) | np.array(argument)[place & 3]
        case "row_shl":
            place = place + argument
        case "row_shr":
            place = place - argument
        case "row_ror":
            place = (place - argument) % 16
        case "row_xmask":
            place = place ^ argument
        case "row_share":
            place = np.full_like(place, argument)
        case "row_mirror":
            place = place ^ 15
        case "row_half_mirror":
            place = place ^ 7
    return np.where((place >= 0) & (place < 16), row_start + place, _NO_LANE)


@executes("v_readlane_b32")
def read_lane(waves: Waves, instruction: Instruction) -> None:
    result, value, lane = instruction.operands
    source = waves.read(lane) % waves.program.lanes
    waves.write(result, _from_lanes(waves, waves.read(value), source)[:, :1])


@executes("v_readfirstlane_b32")
def read_first_active_lane(waves: Waves, instruction: Instruction) -> None:
    result, value = instruction.operands
    source = waves.active.argmax(1)[:, None]
    waves.write(result, _from_lanes(waves, waves.read(value), source)[:, :1])


@executes("v_writelane_b32")
def write_lane(waves: Waves, instruction: Instruction) -> None:
    """Writes whether or not that lane is active."""
    result, value, lane = instruction.operands
    waves.write(result, waves.read(value), lanes=waves.running & (waves.lane == waves.read(lane)))


@executes("v_permlanex?16_b32", {"op_sel"})
def permute_rows(waves: Waves, instruction: Instruction) -> None:
    """Two scalars hold four bits for each place in a row. With `x`, lanes read from the neighbouring row."""
    result, value, low, high = instruction.operands
    selectors = (waves.read(high).astype(U64) << 32) | waves.read(low)
    places = (selectors >> (4 * (waves.lane & 15)).astype(U64)) & 15
    row_start = waves.lane & ~15
    if instruction.operation == "permlanex16":
        row_start ^= 16
    sources = row_start + places.astype(I64)

    reads_inactive, writes_zero = instruction.modifiers.get("op_sel", [0, 0])[:2]
    has_source = _from_lanes(waves, waves.active, sources) | bool(reads_inactive)
    moved = np.where(has_source, _from_lanes(waves, waves.read(value), sources), 0)
    waves.write(result, moved, lanes=waves.active & (has_source | bool(writes_zero)))


@executes("ds_bpermute_b32", {"offset"})
def backward_permute(waves: Waves, instruction: Instruction) -> None:
    """Each lane gives the byte address of the lane that it reads."""
    address = waves.read(instruction.operands[1]) + instruction.modifiers.get("offset", 0)
    _move_through_lds(waves, instruction, address // 4 % waves.program.lanes)


@executes("ds_swizzle_b32", {"offset"})
def swizzle(waves: Waves, instruction: Instruction) -> None:
    pattern = str(instruction.modifiers["offset"])
    swap = re.fullmatch(r"swizzle\(SWAP,(\d+)\)", pattern)
    if not swap:
        raise Unsupported(f"the pattern `{pattern}`")
    _move_through_lds(waves, instruction, waves.lane ^ int(swap[1]))


def _move_through_lds(waves: Waves, instruction: Instruction, sources: Array) -> None:
    """These use the LDS's wiring and none of its memory. An inactive lane gives zero."""
    offered = np.where(waves.active, waves.read(instruction.operands[-1]), 0)
    waves.write(instruction.operands[0], _from_lanes(waves, offered, sources))
