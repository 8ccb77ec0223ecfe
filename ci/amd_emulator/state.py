"""The registers of many waves that execute together.

A value is an array [wave, lane]. A scalar register has one lane and a constant has one of each, so NumPy's
broadcasting mixes them as the hardware does.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from .arrays import I32, I64, U8, U32, U64, UNSIGNED, Array, DType, bits_of
from .assembly import EXEC, Operand, Program, parse_operand, register_of
from .errors import Unsupported
from .storage import GlobalMemory, Lds

# A NaN as fp32, and its upper half as fp16 and bf16, so that reading a register too early shows.
UNINITIALISED = 0x7FC5A5A5
# The parts of a register that an instruction can select: the first bit, and the number of bits.
PARTS = {"WORD_0": (0, 16), "WORD_1": (16, 16), **{f"BYTE_{n}": (8 * n, 8) for n in range(4)}}
HALVES = "WORD_0", "WORD_1"


class Waves:
    def __init__(self, program: Program, groups: Array, memory: GlobalMemory, lds: Lds) -> None:
        """`groups` has each wave's workgroup, as an index into `lds`."""
        self.program, self.groups, self.memory, self.lds = program, groups, memory, lds
        count = len(groups)
        self.shape = count, program.lanes
        self.lane = np.arange(program.lanes)

        vectors = program.descriptor["next_free_vgpr"] + 1
        accumulators = max(vectors - program.descriptor.get("accum_offset", vectors), 0)
        self._files = {
            "s": np.full((128, count, 1), UNINITIALISED, U32),
            "v": np.full((vectors, *self.shape), UNINITIALISED, U32),
            "a": np.full((accumulators, *self.shape), UNINITIALISED, U32),
        }
        self.scratch: dict[int, Array] = {}  # spilled registers, by offset
        self.scc = np.zeros((count, 1), bool)
        self.pc = np.zeros(count, int)  # an index into the program's lines
        self.saturates = np.full((count, 1), bool(program.descriptor.get("fp16_overflow")))

        self.mask_type = U32 if program.lanes == 32 else U64
        self.exec = parse_operand("exec_lo" if program.lanes == 32 else "exec")
        self.vcc = parse_operand("vcc_lo" if program.lanes == 32 else "vcc")
        self._files["s"][EXEC : EXEC + 2] = 0xFFFFFFFF
        self._held_writes: list[Callable[[], None]] | None = None
        self.select(np.ones(count, bool))

    def select(self, waves: Array) -> None:
        """Chooses the waves that execute the next instructions. The others are at another branch."""
        self.running = waves[:, None]
        self._all_running = bool(waves.all())
        self._update_active()

    def _update_active(self) -> None:
        self.active = self.read_mask(self.exec) & self.running
        self._all_active = bool(self.active.all())

    def registers(self, operand: Operand) -> Array:
        """The operand's registers themselves, as [register, wave, lane]."""
        register = register_of(operand)
        return self._files[register.file][register.first : register.first + register.count]

    def read(self, operand: Operand, dtype: DType = U32, part: str | None = None) -> Array:
        """The operand's bits, or one of their `PARTS`, taken as that type."""
        if operand.register:
            words = self.registers(operand)
            bits = words[0].astype(UNSIGNED[max(dtype.itemsize, 4)])
            if dtype.itemsize == 8:
                bits |= words[1].astype(U64) << 32
        elif operand.number is not None:
            bits = _constant(operand.number, dtype)
        else:
            raise Unsupported(f"the operand `{operand.text}`")

        if operand.half is not None:
            part = HALVES[operand.half]
        if part in PARTS:
            start, width = PARTS[part]
            at_the_top = bits << (32 - start - width)
            bits = (at_the_top.view(I32) if operand.sign_extended else at_the_top) >> (32 - width)

        value: Array = bits.astype(UNSIGNED[dtype.itemsize], copy=False).view(dtype)
        if operand.absolute:
            value = abs(value)
        return -value if operand.negated else value

    def write(
        self,
        operand: Operand,
        value: Array,
        dtype: DType = U32,
        part: str | None = None,
        lanes: Array | None = None,
    ) -> None:
        """Converts the value to that type and writes it, by default in the active lanes."""
        if self._held_writes is not None:
            self._held_writes.append(functools.partial(self.write, operand, value, dtype, part, lanes))
            return
        if operand.text == "null":
            return
        register, words = register_of(operand), self.registers(operand)
        bits = bits_of(value.astype(dtype, copy=False))

        # A 16-bit result leaves the register's other half alone on RDNA, and clears it on CDNA.
        if part is None and dtype.itemsize == 2 and register.file == "v" and self.program.generation > 9:
            part = HALVES[operand.half or 0]
        if part in PARTS:
            start, width = PARTS[part]
            mask = np.uint32((2**width - 1) << start)
            bits = (words[0] & ~mask) | ((bits.astype(U32) << start) & mask)

        where: Array | bool  # True is quicker than a full mask
        if register.file == "s":
            where = self._all_running or self.running
        else:
            where = (self._all_active or self.active) if lanes is None else lanes
        np.copyto(words[0], bits, casting="unsafe", where=where)
        if dtype.itemsize == 8:
            np.copyto(words[1], bits >> 32, casting="unsafe", where=where)
        if register.file == "s" and register.first >= EXEC:
            self._update_active()

    def read_mask(self, operand: Operand) -> Array:
        """A scalar operand as one boolean a lane."""
        mask = self.read(operand, self.mask_type)
        return np.unpackbits(mask.view(U8), axis=1, bitorder="little").view(bool)

    def write_mask(self, operand: Operand, booleans: Array) -> None:
        """The bits of inactive lanes become zero."""
        mask = np.packbits(booleans & self.active, axis=1, bitorder="little")
        self.write(operand, np.ascontiguousarray(mask).view(self.mask_type), self.mask_type)

    def set_scc(self, booleans: Array) -> None:
        np.copyto(self.scc, booleans, where=self.running)

    def in_every_lane(self, value: Array) -> Array:
        return value if value.shape == self.shape else np.broadcast_to(value, self.shape)

    @contextmanager
    def writing_last(self) -> Iterator[None]:
        """Holds writes back to the end: both instructions of a pair read before either writes."""
        held: list[Callable[[], None]] = []
        self._held_writes = held
        yield
        self._held_writes = None
        for write in held:
            write()


@functools.lru_cache(maxsize=None, typed=True)
def _constant(number: int | float, dtype: DType) -> Array:
    container = UNSIGNED[max(dtype.itemsize, 4)]
    if isinstance(number, float):
        return bits_of(np.full((1, 1), number, f"f{dtype.itemsize}")).astype(container)
    if dtype == I64 and 2**31 <= number < 2**32:  # a literal has 32 bits, and its sign is extended
        number -= 2**32
    return np.full((1, 1), number % 2 ** (8 * container.itemsize), container)
