"""The formulas of the scalar and the vector ALU. Most new instructions need only a row here."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .arrays import ANY_TYPE, F16, F32, F64, I16, I32, I64, TYPES, U16, U32, U64, Array, DType
from .registry import one_of

Function = Callable[..., Array]


@dataclass(frozen=True)
class Formula:
    result: DType
    sources: tuple[DType, ...]
    function: Function


def fma(a: Array, b: Array, c: Array) -> Array:
    """In fp64, where the product is exact."""
    total: Array = a.astype(F64) * b + c
    return total


def _shift_left(value: Array, count: Array) -> Array:
    shifted: Array = value << _shift_count(count, value)
    return shifted


def _shift_right(value: Array, count: Array) -> Array:
    shifted: Array = value >> _shift_count(count, value)
    return shifted


def _shift_count(count: Array, value: Array) -> Array:
    return (count & (8 * value.itemsize - 1)).astype(value.dtype)


def _bit_field(value: Array, start: Array, width: Array | None = None) -> Array:
    """The scalar form has the width in the upper half of `start`. A signed type extends the field's sign."""
    width = (start >> 16) & 127 if width is None else width & 31
    limit = 1 << width.astype(I64)
    field: Array = _shift_right(value, start).astype(I64) & (limit - 1)
    if value.dtype.kind == "i":
        field -= (field << 1) & limit
    return field


def _permute_bytes(high: Array, low: Array, selectors: Array) -> Array:
    """Selectors 0 to 7 pick a byte, 8 to 11 repeat a word's sign, 12 gives 0x00, and the rest 0xFF."""
    pool = (high.astype(U64) << 32) | low
    result = np.zeros((1, 1), U64)
    for start in range(0, 32, 8):
        selector = ((selectors >> start) & 255).astype(U64)
        byte = (pool >> ((selector & 7) * 8)) & 255
        if (selector > 7).any():
            sign = ((pool >> ((selector & 3) * 16 + 15)) & 1) * 255
            byte = np.select([selector < 8, selector < 12, selector == 12], [byte, sign, byte & 0], 255)
        result = result | (byte << start)
    return result


def _reverse_bits(value: Array) -> Array:
    return functools.reduce(operator.or_, (((value >> bit) & 1) << (31 - bit) for bit in range(32)))


def _transcendental(function: Function) -> Function:
    """Correctly rounded, where the hardware may be off by one unit. Both flush denormals."""

    def flush(x: Array) -> Array:
        return np.where(abs(x) < 2.0**-126, x * 0, x)

    return lambda x: flush(function(flush(x).astype(F64)).astype(F32))


def _to_integer(dtype: DType) -> Function:
    limits = np.iinfo(dtype)
    return lambda x: np.clip(np.nan_to_num(x.astype(F64)), limits.min, limits.max).astype(I64)


def _product_of_24_bits(a: Array, b: Array) -> Array:
    product: Array = ((a << 8) >> 8).astype(I64) * ((b << 8) >> 8)
    return product


def _unchanged(value: Array) -> Array:
    return value


# By the name without its unit and its type. The sources and the result all have that type.
OF_ONE_TYPE: dict[str, Function] = {
    "mov": _unchanged,
    # Bits.
    "not": operator.inv,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "xnor": lambda a, b: ~(a ^ b),
    "and_not1": lambda a, b: a & ~b,
    "or_not1": lambda a, b: a | ~b,
    "or3": lambda a, b, c: a | b | c,
    "xor3": lambda a, b, c: a ^ b ^ c,
    "and_or": lambda a, b, c: (a & b) | c,
    "bfi": lambda mask, a, b: (mask & a) | (~mask & b),
    "bfe": _bit_field,
    "bfrev": _reverse_bits,
    "brev": _reverse_bits,
    "perm": _permute_bytes,
    # Shifts. A signed type makes `ashr` arithmetic.
    "lshl": _shift_left,
    "lshr": _shift_right,
    "ashr": _shift_right,
    "lshlrev": lambda count, a: _shift_left(a, count),
    "lshrrev": lambda count, a: _shift_right(a, count),
    "ashrrev": lambda count, a: _shift_right(a, count),
    "lshl_add": lambda a, count, c: _shift_left(a, count) + c,
    "lshl_or": lambda a, count, c: _shift_left(a, count) | c,
    "add_lshl": lambda a, b, count: _shift_left(a + b, count),
    "alignbit": lambda high, low, count: ((high.astype(U64) << 32) | low) >> (count & 31),
    # Sums and products.
    "abs": abs,
    "add": operator.add,
    "add3": lambda a, b, c: a + b + c,
    "xad": lambda a, b, c: (a ^ b) + c,
    "sub": operator.sub,
    "subrev": lambda a, b: b - a,
    "mul": operator.mul,
    "mul_lo": operator.mul,
    "mul_hi": lambda a, b: (a.astype(I64) * b) >> 32,
    "mad": lambda a, b, c: a * b + c,
    "fma": fma,
    "fmac": fma,
    "fmamk": fma,
    "fmaak": fma,
    # Extremes. A NaN loses to a number.
    "max": np.fmax,
    "min": np.fmin,
    "max3": lambda a, b, c: np.fmax(np.fmax(a, b), c),
    "min3": lambda a, b, c: np.fmin(np.fmin(a, b), c),
    "maxmin": lambda a, b, c: np.fmin(np.fmax(a, b), c),
    "minmax": lambda a, b, c: np.fmax(np.fmin(a, b), c),
    "med3": lambda a, b, c: np.fmax(np.fmin(a, b), np.fmin(np.fmax(a, b), c)),
    # Of floats only.
    "rndne": np.rint,
    "trunc": np.trunc,
    "floor": np.floor,
    "exp": _transcendental(np.exp2),
    "log": _transcendental(np.log2),
    "rcp": _transcendental(np.reciprocal),
    "rsq": _transcendental(lambda x: 1 / np.sqrt(x)),
    "sqrt": _transcendental(np.sqrt),
    # A division's last step is given the operands again, so the steps before it are not relied on.
    "div_fmas": fma,
    "div_fixup": lambda _, denominator, numerator: numerator / denominator,
}

# By the name without its unit. These win over `OF_ONE_TYPE`.
OF_MIXED_TYPES: dict[str, Formula] = {
    "cvt_f32_u32": Formula(F32, (U32,), _unchanged),
    "cvt_f32_i32": Formula(F32, (I32,), _unchanged),
    "cvt_f32_f16": Formula(F32, (F16,), _unchanged),
    "cvt_f16_f32": Formula(F16, (F32,), _unchanged),
    "cvt_u32_f32": Formula(U32, (F32,), _to_integer(U32)),
    "cvt_i32_f32": Formula(I32, (F32,), _to_integer(I32)),
    "sext_i32_i16": Formula(I32, (I16,), _unchanged),
    "sext_i32_i8": Formula(I32, (I32,), lambda a: (a << 24) >> 24),
    "ldexp_f32": Formula(F32, (F32, I32), np.ldexp),
    "pack_b32_f16": Formula(U32, (F16, F16), lambda a, b: a.view(U16) | (b.view(U16).astype(U32) << 16)),
    "pack_ll_b32_b16": Formula(U32, (U32, U32), lambda a, b: (a & 0xFFFF) | (b << 16)),
    "pack_lh_b32_b16": Formula(U32, (U32, U32), lambda a, b: (a & 0xFFFF) | (b & 0xFFFF0000)),
    "pack_hl_b32_b16": Formula(U32, (U32, U32), lambda a, b: (a >> 16) | (b << 16)),
    "pack_hh_b32_b16": Formula(U32, (U32, U32), lambda a, b: (a >> 16) | (b & 0xFFFF0000)),
    "mul_u32_u24": Formula(U32, (U32, U32), _product_of_24_bits),
    "mul_i32_i24": Formula(I32, (I32, I32), _product_of_24_bits),
    "mul_hi_u32_u24": Formula(U32, (U32, U32), lambda a, b: _product_of_24_bits(a, b) >> 32),
    "mul_hi_i32_i24": Formula(I32, (I32, I32), lambda a, b: _product_of_24_bits(a, b) >> 32),
    "mad_u32_u24": Formula(U32, (U32, U32, U32), lambda a, b, c: _product_of_24_bits(a, b) + c),
    "mad_i32_i24": Formula(I32, (I32, I32, I32), lambda a, b, c: _product_of_24_bits(a, b) + c),
    "mad_u32_u16": Formula(U32, (U16, U16, U32), lambda a, b, c: a.astype(U32) * b + c),
    "mad_i32_i16": Formula(I32, (I16, I16, I32), lambda a, b, c: a.astype(I32) * b + c),
    "lshl_b64": Formula(U64, (U64, U32), _shift_left),
    "lshr_b64": Formula(U64, (U64, U32), _shift_right),
    "ashr_i64": Formula(I64, (I64, U32), _shift_right),
    "lshlrev_b64": Formula(U64, (U32, U64), OF_ONE_TYPE["lshlrev"]),
    "lshrrev_b64": Formula(U64, (U32, U64), OF_ONE_TYPE["lshrrev"]),
    "ashrrev_i64": Formula(I64, (U32, I64), OF_ONE_TYPE["ashrrev"]),
    "lshl_add_u64": Formula(U64, (U64, U32, U64), OF_ONE_TYPE["lshl_add"]),
    "bfe_i64": Formula(I64, (I64, U32), _bit_field),
    "bfe_u64": Formula(U64, (U64, U32), _bit_field),
}
ANY_FORMULA = one_of([f"{one_of(OF_ONE_TYPE)}_{ANY_TYPE}", *OF_MIXED_TYPES])

# `n` before a name negates it, which for floats also makes it true of NaNs.
_COMPARISONS: dict[str, Function] = {
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "lg": lambda a, b: (a < b) | (a > b),
    "o": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "u": lambda a, b: np.isnan(a) | np.isnan(b),
}
ANY_COMPARISON = f"n?{one_of(_COMPARISONS)}_{ANY_TYPE}"


@functools.cache
def formula_of(instruction_name: str) -> Formula:
    name = instruction_name.partition("_")[2]
    if name in OF_MIXED_TYPES:
        return OF_MIXED_TYPES[name]
    operation, _, suffix = name.rpartition("_")
    return Formula(TYPES[suffix], (TYPES[suffix],) * 3, OF_ONE_TYPE[operation])


def compare(relation: str, a: Array, b: Array) -> Array:
    if relation in _COMPARISONS:
        return _COMPARISONS[relation](a, b)
    return ~_COMPARISONS[relation.removeprefix("n")](a, b)
