"""Vector instructions, in which each lane computes by itself."""

from __future__ import annotations

import numpy as np
import torch

from .arithmetic import ANY_COMPARISON, ANY_FORMULA, OF_ONE_TYPE, Formula, compare, fma, formula_of
from .arrays import F16, F32, I64, TYPES, U16, U32, U64, Array, DType, bits_of
from .assembly import Instruction, Operand
from .cross_lane import DPP_MODIFIERS, apply_dpp
from .errors import Unsupported
from .registry import executes
from .state import HALVES, PARTS, Waves

# These select parts of registers: CDNA's SDWA, and `op_sel` for 16-bit operands.
_PART_MODIFIERS = {"src0_sel", "src1_sel", "dst_sel", "dst_unused", "op_sel"}


@executes(f"v_{ANY_FORMULA}", _PART_MODIFIERS | DPP_MODIFIERS | {"clamp"})
def formula(waves: Waves, instruction: Instruction) -> None:
    result, *operands = instruction.operands
    if instruction.operation == "fmac":
        operands.append(result)
    how = _saturating(instruction) if "clamp" in instruction.modifiers else formula_of(instruction.name)
    _compute(waves, instruction, how, operands)


def _saturating(instruction: Instruction) -> Formula:
    """Returns the formula of an integer sum or difference that stops at its type's limits."""
    how = formula_of(instruction.name)
    if instruction.operation not in ("add", "sub", "subrev") or how.result.kind == "f":
        raise Unsupported(f"the modifier `clamp` of `{instruction.name}`")
    limits = np.iinfo(how.result)

    def saturated(a: Array, b: Array) -> Array:
        return how.function(a.astype(I64), b.astype(I64)).clip(limits.min, limits.max)

    return Formula(how.result, how.sources, saturated)


@executes("v_cndmask_b(16|32)", _PART_MODIFIERS | DPP_MODIFIERS)
def select(waves: Waves, instruction: Instruction) -> None:
    _, if_clear, if_set, *given_mask = instruction.operands
    mask = waves.read_mask(given_mask[0] if given_mask else waves.vcc)  # in a pair it is implied
    dtype = F32 if instruction.suffix == "b32" else F16  # its sources can be negated as floats

    def choose(a: Array, b: Array) -> Array:
        return np.where(mask, b, a)

    _compute(waves, instruction, Formula(dtype, (dtype, dtype), choose), [if_clear, if_set])


def _compute(waves: Waves, instruction: Instruction, how: Formula, operands: list[Operand]) -> None:
    modifiers = instruction.modifiers
    sources = [
        waves.read(operand, how.sources[n], _source_part(instruction, n))
        for n, operand in enumerate(operands)
    ]
    lanes = None
    if "row_mask" in modifiers:
        sources[0], lanes = apply_dpp(waves, sources[0], modifiers)
    value, dtype = how.function(*sources), how.result

    part = "WORD_1" if modifiers.get("op_sel", [0])[-1] else modifiers.get("dst_sel")
    if modifiers.get("dst_unused") == "UNUSED_SEXT":
        raise Unsupported("`dst_unused:UNUSED_SEXT`")
    if modifiers.get("dst_unused") == "UNUSED_PAD" and part in PARTS:  # the other bits become zero
        start, width = PARTS[part]
        value = (bits_of(value.astype(dtype)).astype(U32) & (2**width - 1)) << start
        dtype, part = U32, None
    waves.write(instruction.operands[0], value, dtype, part, lanes)


def _source_part(instruction: Instruction, number: int) -> str | None:
    if "op_sel" in instruction.modifiers and instruction.modifiers["op_sel"][number]:
        return "WORD_1"
    return instruction.modifiers.get(f"src{number}_sel")


@executes(f"v_cmpx?_({ANY_COMPARISON}|class_f(16|32))", {"src0_sel", "src1_sel"})
def comparison(waves: Waves, instruction: Instruction) -> None:
    """`cmpx` also switches off the lanes in which it is false."""
    *results, left, right = instruction.operands
    form, relation = instruction.operation.split("_")
    dtype = TYPES[instruction.suffix]
    a = waves.read(left, dtype, _source_part(instruction, 0))
    b = waves.read(right, U32 if relation == "class" else dtype, _source_part(instruction, 1))
    holds = _is_of_class(a, b) if relation == "class" else compare(relation, a, b)
    if form == "cmpx":
        results.append(waves.exec)
    for result in results:
        waves.write_mask(result, holds)


def _is_of_class(x: Array, classes: Array) -> Array:
    """Bit 1 stands for a quiet NaN. Bits 2 to 9 go from -inf through normal, denormal and zero to +inf."""
    size = abs(x)
    rank = np.select([size == 0, size < np.finfo(x.dtype).tiny, size < np.inf], [0, 1, 2], 3)
    bit = np.where(np.isnan(x), 1, np.where(np.signbit(x), 5 - rank, 6 + rank))
    holds: Array = (classes >> bit) & 1 == 1
    return holds


@executes("v_(add|sub|subrev)_co(_ci)?_u32")
def add_with_carry(waves: Waves, instruction: Instruction) -> None:
    result, carry_out, left, right, *carry_in = instruction.operands
    a, b = waves.read(left).astype(I64), waves.read(right).astype(I64)
    if instruction.operation.startswith("subrev"):
        a, b = b, a
    if carry_in:
        b = b + waves.read_mask(carry_in[0])
    total = a + b if instruction.operation.startswith("add") else a - b
    waves.write(result, total)
    waves.write_mask(carry_out, total >> 32 != 0)


@executes("v_mad_(u64_u32|i64_i32)")
def wide_multiply_add(waves: Waves, instruction: Instruction) -> None:
    """Its carry is not computed: compilers give it a register only because they must."""
    result, _, a, b, c = instruction.operands
    narrow, wide = TYPES[instruction.suffix], TYPES[instruction.operation.removeprefix("mad_")]
    product = waves.read(a, narrow).astype(wide) * waves.read(b, narrow).astype(wide)
    waves.write(result, product + waves.read(c, wide), wide)


@executes("v_div_scale_f32")
def scale_for_division(waves: Waves, instruction: Instruction) -> None:
    """Never scales, since `div_fixup` divides exactly."""
    result, was_scaled, value, *_ = instruction.operands
    waves.write(result, waves.read(value, F32), F32)
    waves.write_mask(was_scaled, np.zeros(waves.shape, bool))


@executes("v_fma_mix(_f32|lo_f16|hi_f16)", {"op_sel", "op_sel_hi"})
def mixed_precision_fma(waves: Waves, instruction: Instruction) -> None:
    """`op_sel_hi` marks the sources that are fp16, and `op_sel` says which half they are in."""
    result, *operands = instruction.operands
    are_fp16, halves = (instruction.modifiers.get(key, [0, 0, 0]) for key in ("op_sel_hi", "op_sel"))
    sources = [
        waves.read(operand, F16, HALVES[half]) if is_fp16 else waves.read(operand, F32)
        for operand, is_fp16, half in zip(operands, are_fp16, halves, strict=True)
    ]
    part = {"fma_mixlo": "WORD_0", "fma_mixhi": "WORD_1"}.get(instruction.operation)
    waves.write(result, fma(*sources).astype(F32), TYPES[instruction.suffix], part)


@executes(
    "v_pk_(add|sub|mul|mul_lo|fma|max|min|lshlrev|lshrrev|ashrrev)_([buif]16|f32)",
    {"op_sel", "op_sel_hi", "neg_lo", "neg_hi"},
)
def packed(waves: Waves, instruction: Instruction) -> None:
    """Two results at once. For each, a modifier says which element of every source it takes."""
    result, *operands = instruction.operands
    dtype, function = TYPES[instruction.suffix], OF_ONE_TYPE[instruction.operation.removeprefix("pk_")]
    values = []
    for usual, select_key, negate_key in (0, "op_sel", "neg_lo"), (1, "op_sel_hi", "neg_hi"):
        elements = instruction.modifiers.get(select_key, [usual] * 3)
        negated = instruction.modifiers.get(negate_key, [0] * 3)
        sources = [_element(waves, operand, dtype, elements[n]) for n, operand in enumerate(operands)]
        sources = [-source if negated[n] else source for n, source in enumerate(sources)]
        values.append(function(*sources).astype(dtype))
    _write_pair(waves, result, *values)


@executes("v_pk_mov_b32", {"op_sel"})
def packed_move(waves: Waves, instruction: Instruction) -> None:
    result, low, high = instruction.operands
    first, second = instruction.modifiers.get("op_sel", [0, 0])
    _write_pair(waves, result, _element(waves, low, U32, first), _element(waves, high, U32, second))


def _element(waves: Waves, operand: Operand, dtype: DType, number: int) -> Array:
    if dtype.itemsize == 2:
        return waves.read(operand, dtype, HALVES[number])
    if operand.register:
        element: Array = waves.registers(operand)[number].view(dtype)
        return element
    # A constant stands for both elements. LLVM relies on that, and AMD's own emulator agrees:
    # https://github.com/ROCm/rocm-systems/pull/10589
    return waves.read(operand, dtype)


def _write_pair(waves: Waves, result: Operand, low: Array, high: Array) -> None:
    both = bits_of(low).astype(U64) | (bits_of(high).astype(U64) << (8 * low.itemsize))
    waves.write(result, both, U64 if low.itemsize == 4 else U32)


@executes("v_cvt_pk_fp8_f32", {"op_sel"})
def to_fp8(waves: Waves, instruction: Instruction) -> None:
    result, *operands = instruction.operands
    fp8 = torch.float8_e4m3fnuz if waves.program.target.startswith("gfx94") else torch.float8_e4m3fn
    largest = torch.finfo(fp8).max

    def narrow(x: Array) -> Array:
        x = np.where(waves.saturates & np.isfinite(x), x.clip(-largest, largest), x)
        return torch.from_numpy(x).to(fp8).view(torch.uint8).numpy().astype(U16)

    low, high = (narrow(waves.read(operand, F32)) for operand in operands)
    half = instruction.operands[0].half or instruction.modifiers.get("op_sel", [0])[-1]
    waves.write(result, low | (high << 8), U16, HALVES[half])
