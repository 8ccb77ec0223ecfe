"""NumPy's types, by the names that AMD's instructions give them."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

U8, U16, U32, U64 = (np.dtype(f"u{size}") for size in (1, 2, 4, 8))
I16, I32, I64 = (np.dtype(f"i{size}") for size in (2, 4, 8))
F16, F32, F64 = (np.dtype(f"f{size}") for size in (2, 4, 8))

UNSIGNED: dict[int, DType] = {1: U8, 2: U16, 4: U32, 8: U64}  # by size in bytes
TYPES: dict[str, DType] = {
    "b16": U16, "u16": U16, "i16": I16, "f16": F16,
    "b32": U32, "u32": U32, "i32": I32, "f32": F32,
    "b64": U64, "u64": U64, "i64": I64,
}  # fmt: skip
ANY_TYPE = f"({'|'.join(TYPES)})"  # for patterns of names


def bits_of(values: Array) -> Array:
    return values.view(UNSIGNED[values.itemsize])


def from_bf16(bits: Array) -> Array:
    """NumPy has no bf16. It is the upper half of an fp32."""
    widened: Array = bits.astype(U32) << 16
    return widened.view(F32)
