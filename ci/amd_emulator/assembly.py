"""Parses a kernel's assembly text. Each instruction gets one name, whatever its generation calls it."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from .errors import Unsupported

_BITS = {"short": 16, "byte": 8}
# Applied in order. The names that result are mostly those of RDNA 3.
SPELLINGS: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    # Encodings and variants that compute the same.
    (r"_e32|_e64|_dpp|_sdwa|_iflag|_dual", ""),
    (r"_(nc|num)_", "_"),
    (r"^v_s_", "v_"),
    # Carries.
    (r"^s_(add|sub)_co_ci_", r"s_\1_ci_"),
    (r"^s_(add|sub|addk)_co_", r"s_\1_"),
    (r"^s_(addc|subb)_", lambda found: f"s_{found[1][:3]}_ci_"),
    (r"^v_(add|sub)[cb](rev)?_co_", r"v_\1\2_co_ci_"),
    (r"mad_co_", "mad_"),
    # CDNA's names.
    (r"(and|or)n2", r"\1_not1"),
    (r"accvgpr_\w+_b32", "mov_b32"),
    (r"ds_read", "ds_load"),
    (r"ds_write", "ds_store"),
    (r"(load|store)2st64", r"\1_2addr_stride64"),
    (r"(load|store)2", r"\1_2addr"),
    (r"dword(?:x(\d+))?", lambda found: f"b{32 * int(found[1] or 1)}"),
    (r"_([us])(short|byte)", lambda found: f"_{found[1].replace('s', 'i')}{_BITS[found[2]]}"),
    (r"_(short|byte)", lambda found: f"_b{_BITS[found[1]]}"),
]


@dataclass(frozen=True)
class Register:
    file: str  # "s" for scalar, "v" for vector, "a" for CDNA's accumulators
    first: int
    count: int = 1


@dataclass(frozen=True)
class Operand:
    """A register, a number, or only its text, as `off` and labels are."""

    text: str
    register: Register | None = None
    number: int | float | None = None
    half: int | None = None  # 0 for `v1.l`, 1 for `v1.h`
    negated: bool = False
    absolute: bool = False
    sign_extended: bool = False


# These live among the scalar registers, at the numbers that encode them.
VCC, TTMP, M0, EXEC = 106, 108, 124, 126
_NAMED = {
    "vcc": Register("s", VCC, 2),
    "vcc_lo": Register("s", VCC),
    "vcc_hi": Register("s", VCC + 1),
    "m0": Register("s", M0),
    "exec": Register("s", EXEC, 2),
    "exec_lo": Register("s", EXEC),
    "exec_hi": Register("s", EXEC + 1),
}


@dataclass(frozen=True)
class Instruction:
    name: str  # such as v_add_f32
    operands: tuple[Operand, ...]
    modifiers: dict[str, Any]  # `offset:8` gives an int, `op_sel:[0,1]` a list, and the rest text

    @functools.cached_property
    def operation(self) -> str:
        """The name without its unit and its type: `add` for v_add_f32."""
        return self.name.partition("_")[2].rpartition("_")[0]

    @functools.cached_property
    def suffix(self) -> str:
        """The type that the name ends in: `f32` for v_add_f32."""
        return self.name.rpartition("_")[2]


@dataclass(frozen=True)
class Line:
    text: str
    instructions: tuple[Instruction, ...]  # two where RDNA issues a pair at once


@dataclass(frozen=True)
class Argument:
    """A place in the block of memory from which a kernel reads its arguments."""

    offset: int
    size: int
    kind: str


@dataclass(frozen=True)
class Program:
    name: str
    target: str
    lines: list[Line]
    labels: dict[str, int]  # to indexes of `lines`
    descriptor: dict[str, int]  # the `.amdhsa_` directives, without that prefix
    arguments: list[Argument]

    @property
    def lanes(self) -> int:
        return 32 if self.descriptor.get("wavefront_size32") else 64

    @property
    def generation(self) -> int:
        """9 for CDNA, 11 for RDNA 3 and 3.5, and 12 for RDNA 4."""
        return int(self.target[3:-2])


def parse(assembly: str) -> Program:
    code, _, metadata = assembly.partition(".amdhsa_kernel ")
    lines: list[Line] = []
    labels = {}
    for commented in code.splitlines():
        text = commented.partition(";")[0].strip()
        if text.endswith(":"):
            labels[text[:-1]] = len(lines)
        elif text and not text.startswith("."):
            lines.append(parse_line(text))
    arguments = re.findall(r"\.offset:\s+(\d+)\s+\.size:\s+(\d+)\s+\.value_kind:\s+(\w+)", metadata)
    return Program(
        name=metadata.split(maxsplit=1)[0],
        target=re.findall(r"\.amdgcn_target .*-(gfx\w+)", code)[0],
        lines=lines,
        labels=labels,
        descriptor={key: int(value) for key, value in re.findall(r"\.amdhsa_(\w+) (\d+)", metadata)},
        arguments=[Argument(int(offset), int(size), kind) for offset, size, kind in arguments],
    )


@functools.cache
def parse_line(text: str) -> Line:
    return Line(text, tuple(_parse_instruction(half.strip()) for half in text.split("::")))


def _parse_instruction(text: str) -> Instruction:
    mnemonic, _, rest = text.partition(" ")
    # Commas part the operands, and spaces the modifiers after them. Neither counts within parentheses.
    *operands, tail = re.split(r", (?![^(]*\))", rest)
    last, *modifiers = re.split(r" +(?![^(]*\))", tail)
    if last:
        operands.append(last)
    return Instruction(
        _canonical_name(mnemonic), tuple(map(parse_operand, operands)), dict(map(_parse_modifier, modifiers))
    )


@functools.cache
def _canonical_name(name: str) -> str:
    for pattern, replacement in SPELLINGS:
        name = re.sub(pattern, replacement, name)
    return name


def _parse_modifier(text: str) -> tuple[str, Any]:
    key, _, value = text.partition(":")
    if value.startswith("["):
        return key, [int(each) for each in value[1:-1].split(",")]
    return key, int(value, 0) if re.match(r"-?\d", value) else value


@functools.cache
def parse_operand(text: str) -> Operand:
    if text in _NAMED:
        return Operand(text, _NAMED[text])
    if found := re.fullmatch(r"(v|s|a|ttmp)\[?(\d+)(?::(\d+)\])?(?:\.([lh]))?", text):
        file, first = found[1], int(found[2])
        count = int(found[3] or first) - first + 1
        register = Register("s", TTMP + first, count) if file == "ttmp" else Register(file, first, count)
        return Operand(text, register, half="lh".index(found[4]) if found[4] else None)
    if re.fullmatch(r"-?\d+\.\d+", text):
        return Operand(text, number=float(text))
    if re.fullmatch(r"-?(0x[0-9a-f]+|\d+)", text):
        return Operand(text, number=int(text, 0))
    if text == "null":
        return Operand(text, number=0)
    if found := re.fullmatch(r"-(.+)|neg\((.+)\)", text):
        return replace(parse_operand(found[1] or found[2]), negated=True)
    if found := re.fullmatch(r"\|(.+)\|", text):
        return replace(parse_operand(found[1]), absolute=True)
    if found := re.fullmatch(r"sext\((.+)\)", text):
        return replace(parse_operand(found[1]), sign_extended=True)
    return Operand(text)


def register_of(operand: Operand) -> Register:
    if operand.register is None:
        raise Unsupported(f"the operand `{operand.text}` here")
    return operand.register
