"""The matrix units: WMMA on RDNA, and MFMA on CDNA. Both compute D = A·B + C over a whole wave.

With a result of n by n, lane l holds row l % n of A, and column l % n of B, C and D. The n lanes that share
l // n are called a block here. Generations differ in how the blocks divide the rest among them.
"""

from __future__ import annotations

import numpy as np

from .arrays import F16, F32, F64, U16, U32, Array, from_bf16
from .assembly import Instruction, Operand
from .errors import KernelFault
from .registry import executes
from .state import Waves


@executes("v_wmma_f32_16x16x16_b?f16|v_mfma_f32_(16x16x16|32x32x8)_b?f16")
def multiply_accumulate(waves: Waves, instruction: Instruction) -> None:
    d, a, b, c = instruction.operands
    side = 32 if "_32x32x" in instruction.name else 16
    a_rows, b_columns = (_factor(waves, operand, instruction.suffix, side) for operand in (a, b))
    product = a_rows @ b_columns.transpose(0, 2, 1)

    results = waves.registers(d)
    rows = _result_rows(waves, len(results), side)
    by_register = product[:, rows, waves.lane % side].transpose(1, 0, 2)
    addend = waves.registers(c).view(F32) if c.register else waves.read(c, F32)
    np.copyto(results, (by_register + addend).astype(F32).view(U32), where=waves.running)


def _factor(waves: Waves, operand: Operand, suffix: str, side: int) -> Array:
    """A, or B transposed, as [wave, row, k]."""
    bits = np.ascontiguousarray(waves.registers(operand).transpose(1, 2, 0)).view(U16)
    blocks = np.split(bits, waves.program.lanes // side, axis=1)
    if waves.program.generation == 11:  # each block holds all of k
        if ((blocks[0] != blocks[1]).any((1, 2)) & waves.running[:, 0]).any():
            raise KernelFault("the two halves of a wave hold different WMMA operands")
        whole = blocks[0]
    else:
        whole = np.concatenate(blocks, axis=2)
    return (from_bf16(whole) if suffix == "bf16" else whole.view(F16)).astype(F64)


def _result_rows(waves: Waves, registers: int, side: int) -> Array:
    """The row of C and D that is in each [register, lane]."""
    register, block = np.arange(registers)[:, None], waves.lane // side
    blocks = waves.program.lanes // side
    # The blocks take turns, each with a run of this many rows.
    run = {9: 4, 11: 1, 12: 8}[waves.program.generation]
    rows: Array = (register // run * blocks + block) * run + register % run
    return rows
