"""Runs a kernel over a grid of workgroups: their arguments, their branches and their barriers."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from . import cross_lane, matrix, memory, scalar, vector  # noqa: F401 (they register their instructions)
from .arrays import U8, U64, Array
from .assembly import Instruction, Line, Program, parse, parse_operand
from .errors import EmulationError, KernelFault, Unsupported
from .registry import Handler, handler_for
from .state import Waves
from .storage import GlobalMemory, Lds

KernelArgument = torch.Tensor | int | float

GROUPS_AT_ONCE = 64
MAX_BRANCHES = 100_000  # between two barriers; more is taken for an endless loop

# These only order or speed up what is already in order here. RDNA 4's barrier is `s_barrier_wait`.
_WITHOUT_EFFECT = re.compile(
    r"s_(wait\w+|nop|delay_alu|clause|sendmsg|setprio|barrier_signal|(set_)?inst_prefetch\w*|code_end)"
    r"|(buffer|global)_(gl\d_inv|inv|wbl2|wb)|v_nop"
)
_CONTROL = re.compile(r"s_(endpgm|barrier(_wait)?|branch|cbranch_(scc[01]|(vcc|exec)n?z))")


@dataclass(frozen=True)
class Step:
    line: Line
    handlers: list[Handler]  # one for each of the line's instructions, unless they have no effect
    is_control: bool


class Kernel:
    """A parsed program with a handler for every instruction, whether or not a launch reaches it."""

    def __init__(self, assembly: str) -> None:
        self.program = parse(assembly)
        self._steps = [self._decode(line) for line in self.program.lines]
        for pointer in "private_segment_buffer", "dispatch_ptr", "queue_ptr":
            if self.program.descriptor.get(f"user_sgpr_{pointer}"):
                raise Unsupported(f"the `{pointer}` that {self.program.name} asks for")

    def launch(
        self, grid: Sequence[int], waves_per_group: int, lds_bytes: int, arguments: Sequence[KernelArgument]
    ) -> None:
        """`arguments` leaves out those that were compiled in."""
        grid = (*grid, 1, 1)[:3]
        block = _argument_block(self.program, grid, arguments)
        storages = [each.untyped_storage() for each in arguments if isinstance(each, torch.Tensor)]
        spans = {(storage.data_ptr(), storage.nbytes()) for storage in storages}
        reachable = GlobalMemory([(block.ctypes.data, block.size), *spans])

        for first in range(0, math.prod(grid), GROUPS_AT_ONCE):
            count = min(GROUPS_AT_ONCE, math.prod(grid) - first)
            lds = Lds(count, lds_bytes)
            batches = []
            for groups, numbers in _two_batches(count, waves_per_group):
                waves = Waves(self.program, groups, reachable, lds)
                ids = np.unravel_index(first + groups, grid, order="F")
                _initialise(waves, block.ctypes.data, ids, numbers)
                batches.append(waves)
            with np.errstate(all="ignore"):
                while batches:
                    batches = [waves for waves in batches if self._run_to_barrier(waves)]

    def _decode(self, line: Line) -> Step:
        name = line.instructions[0].name
        is_control = bool(_CONTROL.fullmatch(name))
        if is_control or _WITHOUT_EFFECT.fullmatch(name):
            return Step(line, [], is_control)
        try:
            return Step(line, [handler_for(each) for each in line.instructions], is_control=False)
        except EmulationError as error:
            self._locate(error, line)
            raise

    def _run_to_barrier(self, waves: Waves) -> bool:
        """Runs each wave to its next barrier or its end. Says whether any has more to do."""
        end = len(self._steps)
        at_barrier = np.zeros(len(waves.pc), bool)
        for _ in range(MAX_BRANCHES):
            ready = ~at_barrier & (waves.pc < end)
            if not ready.any():
                return bool(at_barrier.any())
            # Those furthest behind go first, so that waves which took different branches meet again.
            pc = int(waves.pc[ready].min())
            chosen = ready & (waves.pc == pc)
            waves.select(chosen)
            while not self._steps[pc].is_control:
                self._execute(waves, self._steps[pc])
                pc += 1

            (control,) = self._steps[pc].line.instructions
            waves.pc[chosen] = end if control.name == "s_endpgm" else pc + 1
            if "barrier" in control.name:
                at_barrier |= chosen
            elif "branch" in control.name:
                waves.pc[chosen & _is_taken(waves, control)] = self.program.labels[control.operands[0].text]
        raise KernelFault(f"{self.program.name} does not end")

    def _execute(self, waves: Waves, step: Step) -> None:
        try:
            if len(step.handlers) == 1:
                step.handlers[0](waves, step.line.instructions[0])
            elif step.handlers:
                with waves.writing_last():
                    for handler, instruction in zip(step.handlers, step.line.instructions, strict=True):
                        handler(waves, instruction)
        except Exception as error:
            self._locate(error, step.line)
            raise

    def _locate(self, error: Exception, line: Line) -> None:
        """Adds the instruction to the error's message."""
        error.args = (f"{self.program.name} on {self.program.target}, at `{line.text}`: {error}",)


def _two_batches(group_count: int, waves_per_group: int) -> list[tuple[Array, Array]]:
    """Splits the waves in two, and gives each wave's group and its number within that group.

    One batch runs up to a barrier before the other starts, so a missing barrier shows. Waves whose numbers
    differ in one bit are always apart, and neighbouring groups run them in opposite orders.
    """
    groups, numbers = np.divmod(np.arange(group_count * waves_per_group), waves_per_group)
    late = (np.bitwise_count(numbers) + groups) % 2 == 1
    return [(groups[batch], numbers[batch]) for batch in (~late, late) if batch.any()]


def _argument_block(program: Program, grid: Sequence[int], arguments: Sequence[KernelArgument]) -> Array:
    # A scalar load may fetch more than it needs.
    block = np.zeros(program.descriptor["kernarg_size"] + 64, U8)
    explicit = [place for place in program.arguments if not place.kind.startswith("hidden_")]
    if len(explicit) != len(arguments) + 2:  # Triton appends two scratch pointers, which stay null
        raise Unsupported(f"why {program.name} takes {len(explicit)} arguments, not {len(arguments)} and two")
    counts = {f"hidden_block_count_{axis}": count for axis, count in zip("xyz", grid, strict=True)}
    values = list(zip(explicit, arguments, strict=False))
    values += [(place, counts[place.kind]) for place in program.arguments if place.kind in counts]

    for place, argument in values:
        number = argument.data_ptr() if isinstance(argument, torch.Tensor) else argument
        kind = "f" if isinstance(number, float) else "i"
        block[place.offset : place.offset + place.size] = np.array([number], f"{kind}{place.size}").view(U8)
    return block


def _initialise(waves: Waves, argument_address: int, group_ids: Sequence[Array], numbers: Array) -> None:
    """Sets the registers that the hardware sets before a wave starts."""
    program = waves.program
    x, y, z = (ids[:, None] for ids in group_ids)
    waves.write(parse_operand("s[0:1]"), np.array([[argument_address]]), U64)
    waves.write(parse_operand("v0"), numbers[:, None] * program.lanes + waves.lane)
    if program.generation == 12:
        registers = {"ttmp7": y | (z << 16), "ttmp8": numbers[:, None] << 25, "ttmp9": x}
    else:
        by_axis = zip("xyz", (x, y, z), strict=True)
        wanted = [ids for axis, ids in by_axis if program.descriptor.get(f"system_sgpr_workgroup_id_{axis}")]
        registers = {f"s{n}": ids for n, ids in enumerate(wanted, program.descriptor["user_sgpr_count"])}
    for name, value in registers.items():
        waves.write(parse_operand(name), value)


def _is_taken(waves: Waves, branch: Instruction) -> Array:
    condition = branch.suffix
    if condition == "branch":
        return np.ones(len(waves.pc), bool)
    if condition.startswith("scc"):
        is_set = waves.scc
    else:
        is_set = waves.read(waves.vcc if condition.startswith("vcc") else waves.exec, waves.mask_type) != 0
    return is_set[:, 0] if condition.endswith(("1", "nz")) else ~is_set[:, 0]
