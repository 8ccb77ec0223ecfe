"""Works out which machine an operation is for: this one, a snapshot, a preset or a compute node."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from trainready.core.errors import Command, NoPlan
from trainready.core.home import Home
from trainready.core.versions import numbers
from trainready.env.api.choices import AUTO
from trainready.hardware.detect import detect
from trainready.hardware.machine import Machine
from trainready.hardware.manifests import Manifests
from trainready.hardware.probe import take_snapshot
from trainready.hardware.snapshot import read_snapshot

if TYPE_CHECKING:
    from trainready.env.build.compute_node import Node


class MachineSource(Struct, frozen=True):
    """Where the description of a machine comes from. With neither field, this machine is probed."""

    snapshot: Path | None = None  # `--machine`
    preset: str | None = None  # `--for`

    @property
    def is_local(self) -> bool:
        return self.snapshot is None and self.preset is None

    def load(self, manifests: Manifests) -> Machine:
        if self.preset is not None:
            from trainready.hardware.detect.presets import preset_machine

            return preset_machine(self.preset, manifests)
        return detect(take_snapshot() if self.snapshot is None else read_snapshot(self.snapshot), manifests)


THIS_MACHINE = MachineSource()


def target_node(source: MachineSource, backend: str | None, home: Home, here: Machine) -> Node | None:
    """Returns the compute node to build for, or None to build for this machine.

    If `source` names none, the node of the last install stays the target while this machine lacks its GPU.
    """
    from trainready.env.build import compute_node

    if source.snapshot is not None:
        return compute_node.Node(source.snapshot.name, read_snapshot(source.snapshot))
    if source.preset is not None:
        preset = source.preset.strip()
        return None if preset.lower() == AUTO else compute_node.Node(preset)
    latest = compute_node.latest(home)
    record = latest.readable_record() if latest else None
    if record and backend in (None, AUTO, record.candidate.backend):
        return compute_node.absent_node(home, here)
    return None


def node_machine(node: Node, here: Machine, manifests: Manifests) -> Machine:
    """Returns the node's machine, limited to the wheels that this machine can install for it."""
    from trainready.hardware.detect.presets import preset_machine

    if node.snapshot:
        machine = detect(node.snapshot, manifests)
    else:
        machine = preset_machine(node.name, manifests, like=here.system)
    theirs, ours = machine.system, here.system
    if theirs.platform != ours.platform:
        raise NoPlan(
            f"{node.title} is {theirs.platform}, and this machine builds for {ours.platform}",
            hint=(
                Command("bundle"),
                ", with the same option, collects everything that an install there needs",
            ),
        )
    # The wheels must suit both machines: uv installs only those that this one can load.
    known = [system for system in (theirs, ours) if system.abi_version]
    oldest = min(known, key=lambda system: numbers(system.abi_version or ""), default=theirs)
    return replace(machine, system=replace(theirs, libc=oldest.libc))
