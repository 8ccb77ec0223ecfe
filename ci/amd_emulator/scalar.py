"""Scalar instructions, which compute one value for a whole wave. `launch` has the branches."""

from __future__ import annotations

import re

import numpy as np

from .arithmetic import ANY_COMPARISON, ANY_FORMULA, OF_ONE_TYPE, compare, formula_of
from .arrays import I32, I64, TYPES, U32, Array
from .assembly import Instruction
from .errors import Unsupported
from .registry import executes
from .state import Waves

_SCC_IF_NONZERO = {
    "and",
    "or",
    "xor",
    "xnor",
    "and_not1",
    "or_not1",
    "not",
    "abs",
    "lshl",
    "lshr",
    "ashr",
    "bfe",
}
_SUMS = "(add|sub)(_ci)?_[iu]32"


@executes(f"s_(?!{_SUMS}){ANY_FORMULA}")
def formula(waves: Waves, instruction: Instruction) -> None:
    result, *operands = instruction.operands
    if instruction.operation == "fmac":
        operands.append(result)
    how = formula_of(instruction.name)
    sources = [waves.read(operand, dtype) for operand, dtype in zip(operands, how.sources, strict=False)]
    value = how.function(*sources)
    waves.write(result, value, how.result)
    if instruction.operation in _SCC_IF_NONZERO:
        waves.set_scc(value != 0)
    elif instruction.operation in ("min", "max") and how.result.kind != "f":
        waves.set_scc(value != sources[1])


@executes(f"s_{_SUMS}")
def add_or_subtract(waves: Waves, instruction: Instruction) -> None:
    """SCC takes the carry or the overflow, and `_ci` adds the previous one."""
    result, *operands = instruction.operands
    dtype = TYPES[instruction.suffix]
    a, b = (waves.read(operand, dtype).astype(I64) for operand in operands)
    if instruction.operation.endswith("_ci"):
        b = b + waves.scc
    total = a + b if instruction.operation.startswith("add") else a - b
    waves.write(result, total, dtype)
    waves.set_scc(total != total.astype(dtype))


@executes("s_lshl[1-4]_add_u32")
def shift_and_add(waves: Waves, instruction: Instruction) -> None:
    result, a, b = instruction.operands
    count = int(instruction.name.removeprefix("s_lshl")[0])
    total = (waves.read(a).astype(I64) << count) + waves.read(b)
    waves.write(result, total)
    waves.set_scc(total >= 2**32)


@executes("s_(mov|add|mul)k_i32")
def with_short_constant(waves: Waves, instruction: Instruction) -> None:
    register = instruction.operands[0]
    value = _short_constant(waves, instruction).astype(I64)
    if instruction.operation == "addk":
        value = waves.read(register, I32) + value
        waves.set_scc(value != value.astype(I32))
    elif instruction.operation == "mulk":
        value = waves.read(register, I32) * value
    waves.write(register, value, I32)


@executes(f"s_cmpk?_{ANY_COMPARISON}")
def comparison(waves: Waves, instruction: Instruction) -> None:
    form, relation = instruction.operation.split("_")
    a, b = (waves.read(operand, TYPES[instruction.suffix]) for operand in instruction.operands)
    if form == "cmpk":
        b = _short_constant(waves, instruction)
    waves.set_scc(compare(relation, a, b))


def _short_constant(waves: Waves, instruction: Instruction) -> Array:
    """The `k` forms hold 16 bits, whose sign a signed type extends."""
    return waves.read(instruction.operands[1], TYPES[instruction.suffix.replace("32", "16")])


@executes("s_bitcmp[01]_b32")
def bit_comparison(waves: Waves, instruction: Instruction) -> None:
    value, bit = map(waves.read, instruction.operands)
    waves.set_scc((value >> (bit & 31)) & 1 == int(instruction.operation[-1]))


@executes("s_bitset[01]_b32")
def set_bit(waves: Waves, instruction: Instruction) -> None:
    value, bit = map(waves.read, instruction.operands)
    mask = np.ones_like(value) << (bit & 31)
    waves.write(instruction.operands[0], value | mask if instruction.operation[-1] == "1" else value & ~mask)


@executes("s_cselect_b(32|64)")
def select(waves: Waves, instruction: Instruction) -> None:
    result, if_set, if_clear = instruction.operands
    dtype = TYPES[instruction.suffix]
    waves.write(result, np.where(waves.scc, waves.read(if_set, dtype), waves.read(if_clear, dtype)), dtype)


@executes("s_(and|or|xor|and_not1|or_not1)_saveexec_b(32|64)")
def save_exec(waves: Waves, instruction: Instruction) -> None:
    saved, mask = instruction.operands
    dtype = TYPES[instruction.suffix]
    old = waves.read(waves.exec, dtype)
    new = OF_ONE_TYPE[instruction.operation.removesuffix("_saveexec")](waves.read(mask, dtype), old)
    waves.write(saved, old, dtype)
    waves.write(waves.exec, new, dtype)
    waves.set_scc(new != 0)


@executes("s_setreg_imm32_b32")
def set_mode(waves: Waves, instruction: Instruction) -> None:
    """Only the bit that makes conversions to FP8 saturate."""
    field, value = instruction.operands
    if not re.fullmatch(r"hwreg\(HW_REG_(WAVE_)?MODE, 23, 1\)", field.text):
        raise Unsupported(f"the field `{field.text}`")
    np.copyto(waves.saturates, waves.read(value, U32) != 0, where=waves.running)
