"""Loads, stores and atomics. Each completes at once: wait counters and caches are not modelled."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass

import numpy as np

from .arrays import F32, I32, I64, U32, Array
from .assembly import Instruction, Operand
from .errors import Unsupported
from .registry import executes
from .state import HALVES, UNINITIALISED, Waves
from .storage import Storage

_CACHE_POLICIES = {"glc", "slc", "dlc", "sc0", "sc1", "nt", "scope", "th"}
_GLOBAL_MODIFIERS = {"offset", "offen", *_CACHE_POLICIES}
# `d16` moves one half of a register. Generations put it before the type or after it.
_WIDTH = r"(d16_(hi_)?)?[bui]\d+(_d16(_hi)?)?"


@dataclass(frozen=True)
class Access:
    """Where the lanes that take part go. `offsets` has one entry for each of those."""

    storage: Storage
    lanes: Array
    offsets: Array


@functools.cache
def _size(name: str) -> int:
    """The bytes that a lane moves."""
    return int(re.findall(r"_[buif](\d+)", name)[0]) // 8


def _half(instruction: Instruction, data: Operand) -> int | None:
    if "d16" in instruction.name:
        return int("_hi" in instruction.name)
    return data.half


def _load(waves: Waves, instruction: Instruction, data: Operand, *accesses: Access) -> None:
    """Fills the registers from each access in turn. An active lane that takes no part gets zero."""
    size = _size(instruction.name)
    words = np.concatenate([access.storage.read(access.offsets, size) for access in accesses], axis=1)
    if re.search(r"_i(8|16)", instruction.name):
        words = words.view(f"i{size}")
    values = np.zeros((words.shape[1], *waves.shape), U32)
    values[:, accesses[0].lanes] = words.T
    half = _half(instruction, data)
    if half is None:
        np.copyto(waves.registers(data), values, where=waves.active)
    else:
        waves.write(data, values[0], part=HALVES[half])


def _store(waves: Waves, instruction: Instruction, data: Operand, access: Access) -> None:
    words = waves.registers(data)[:, access.lanes].T
    if _half(instruction, data):
        words = words >> 16
    access.storage.write(access.offsets, _size(instruction.name), words)


@executes(r"s_load_b\d+", {"offset"})
def scalar_load(waves: Waves, instruction: Instruction) -> None:
    data, base, offset = instruction.operands
    size = _size(instruction.name)
    addresses = waves.read(base, I64) + waves.read(offset, I32) + instruction.modifiers.get("offset", 0)
    offsets = waves.memory.offsets(addresses[waves.running], size)
    waves.registers(data)[:, waves.running] = waves.memory.read(offsets, size).T


@executes(f"(global|buffer)_load_{_WIDTH}", _GLOBAL_MODIFIERS)
def load(waves: Waves, instruction: Instruction) -> None:
    data, address, *_ = instruction.operands
    _load(waves, instruction, data, _global_access(waves, instruction, address))


@executes(f"(global|buffer)_store_{_WIDTH}", _GLOBAL_MODIFIERS)
def store(waves: Waves, instruction: Instruction) -> None:
    data, address = _data_and_address(instruction)
    _store(waves, instruction, data, _global_access(waves, instruction, address))


@executes("(global|buffer)_atomic_(add_f32|cmpswap(_b32)?)", _GLOBAL_MODIFIERS)
def atomic(waves: Waves, instruction: Instruction) -> None:
    data, address = _data_and_address(instruction)
    access = _global_access(waves, instruction, address, size=4)
    given = waves.registers(data)[:, access.lanes]
    old = np.empty(len(access.offsets), U32)

    # Lanes that meet at an address take turns.
    waiting = np.arange(len(old))
    while len(waiting):
        offsets, firsts = np.unique(access.offsets[waiting], return_index=True)
        turn = waiting[firsts]
        old[turn] = waves.memory.read(offsets, 4)[:, 0]
        if "cmpswap" in instruction.name:
            new = np.where(old[turn] == given[1, turn], given[0, turn], old[turn])
        else:
            new = (old[turn].view(F32) + given[0, turn].view(F32)).view(U32)
        waves.memory.write(offsets, 4, new[:, None])
        waiting = np.delete(waiting, firsts)

    modifiers = instruction.modifiers
    if "glc" in modifiers or "sc0" in modifiers or "RETURN" in modifiers.get("th", ""):
        returned = np.zeros(waves.shape, U32)
        returned[access.lanes] = old
        waves.write(instruction.operands[0], returned)


def _data_and_address(instruction: Instruction) -> tuple[Operand, Operand]:
    """The operands of a store or an atomic, whose order differs between the two kinds."""
    if instruction.name.startswith("buffer"):
        return instruction.operands[0], instruction.operands[1]
    return instruction.operands[-2], instruction.operands[-3]


def _global_access(waves: Waves, instruction: Instruction, address: Operand, size: int = 0) -> Access:
    size = size or _size(instruction.name)
    lanes, offset = waves.active, instruction.modifiers.get("offset", 0)
    base = instruction.operands[-1]
    if instruction.name.startswith("buffer"):
        # Triton masks a lane by giving it an offset beyond the size in the buffer's descriptor.
        low, high, limit, _ = waves.registers(instruction.operands[2]).astype(I64)
        if "offen" in instruction.modifiers:
            offset = (waves.read(address).astype(I64) + offset) % 2**32
        lanes = lanes & (offset + size <= limit)
        addresses = (low | ((high & 0xFFFF) << 32)) + waves.read(base) + offset
    elif base.text == "off":
        addresses = waves.read(address, I64) + offset
    else:
        addresses = waves.read(base, I64) + waves.read(address) + offset
    return Access(waves.memory, lanes, waves.memory.offsets(waves.in_every_lane(addresses)[lanes], size))


@executes(f"ds_load_(2addr_(stride64_)?)?{_WIDTH}", {"offset", "offset0", "offset1"})
def lds_load(waves: Waves, instruction: Instruction) -> None:
    data, address = instruction.operands
    _load(waves, instruction, data, *_lds_accesses(waves, instruction, address))


@executes(f"ds_store_(2addr_(stride64_)?)?{_WIDTH}", {"offset", "offset0", "offset1"})
def lds_store(waves: Waves, instruction: Instruction) -> None:
    address, *sources = instruction.operands
    for data, access in zip(sources, _lds_accesses(waves, instruction, address), strict=True):
        _store(waves, instruction, data, access)


def _lds_accesses(waves: Waves, instruction: Instruction, address: Operand) -> list[Access]:
    """A `2addr` instruction makes two, and counts their offsets in elements."""
    size, modifiers = _size(instruction.name), instruction.modifiers
    if "2addr" in instruction.name:
        step = 64 * size if "stride64" in instruction.name else size
        offsets = [step * modifiers.get("offset0", 0), step * modifiers.get("offset1", 0)]
    else:
        offsets = [modifiers.get("offset", 0)]
    lanes = waves.active
    groups, addresses = np.repeat(waves.groups, lanes.sum(1)), waves.read(address)[lanes]
    return [Access(waves.lds, lanes, waves.lds.offsets(groups, addresses + each, size)) for each in offsets]


@executes("scratch_(load|store)_b(32|64|96|128)", {"offset", *_CACHE_POLICIES})
def spill(waves: Waves, instruction: Instruction) -> None:
    """Moves spilled registers, which have fixed places."""
    data, *others = (operand for operand in instruction.operands if operand.text != "off")
    if others:
        raise Unsupported("scratch memory at a computed address")
    for number, register in enumerate(waves.registers(data)):
        offset = instruction.modifiers.get("offset", 0) + 4 * number
        slot = waves.scratch.setdefault(offset, np.full(waves.shape, UNINITIALISED, U32))
        if instruction.operation == "load":
            np.copyto(register, slot, where=waves.active)
        else:
            np.copyto(slot, register, where=waves.active)
