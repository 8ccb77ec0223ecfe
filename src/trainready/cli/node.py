"""The command line's part in building for a compute node, and in the first use there."""

from __future__ import annotations

import sys
from argparse import Namespace
from typing import TYPE_CHECKING

from msgspec.structs import replace

from trainready.cli.render import output
from trainready.core.errors import NoPlan, TrainreadyError
from trainready.core.home import Home
from trainready.core.versions import numbers
from trainready.env.build import compute_node
from trainready.env.build.compute_node import Node
from trainready.env.store import state
from trainready.env.store.generation import numbered
from trainready.hardware.machine import Machine

if TYPE_CHECKING:
    from trainready.env.store.evidence import Evidence
    from trainready.env.verify.smoke import Options
    from trainready.hardware.manifests import Manifests


def target_of(arguments: Namespace, home: Home, here: Machine) -> Node | None:
    """The node that the flags name or, on a machine without its GPU, the one of the last install."""
    from trainready.cli.parser import AUTO
    from trainready.hardware.snapshot import read_snapshot

    if arguments.machine is not None:
        return Node(arguments.machine.name, read_snapshot(arguments.machine))
    if arguments.preset is not None:
        return None if arguments.preset.strip().lower() == AUTO else Node(arguments.preset.strip())
    latest = compute_node.latest(home)
    record = latest.readable_record() if latest else None
    if record and arguments.backend in (None, AUTO, record.candidate.backend):
        return compute_node.absent_node(home, here)
    return None


def last_target(home: Home) -> Node | None:
    latest = compute_node.latest(home)
    return compute_node.built_for(latest) if latest else None


def machine_of(target: Node, here: Machine, manifests: Manifests) -> Machine:
    """The node, as far as an environment that is made on this machine can be for it."""
    from trainready.hardware.detect import detect
    from trainready.hardware.detect.presets import preset_machine

    if target.snapshot:
        machine = detect(target.snapshot, manifests)
    else:
        machine = preset_machine(target.name, manifests, like=here.system)
    theirs, ours = machine.system, here.system
    if theirs.platform != ours.platform:
        raise NoPlan(
            f"{target.title} is {theirs.platform}, and this machine builds for {ours.platform}",
            hint="`trainready bundle`, with the same option, gathers all that an install there needs",
        )
    # The wheels must suit both machines: uv installs only those that this one can load.
    known = [system for system in (theirs, ours) if system.abi_version]
    oldest = min(known, key=lambda system: numbers(system.abi_version or ""), default=theirs)
    return replace(machine, system=replace(theirs, libc=oldest.libc))


def activate_pending(home: Home) -> None:
    """Called by every command that uses the environment. It costs nothing unless one is pending."""
    if compute_node.pending(home):
        _activate(home, required=True)
    if home.name or not home.named.exists():
        return
    from trainready.env.store import named  # slow to import, and `run` must start at once

    for other in named.homes(home):
        pending = compute_node.pending(other)
        record = pending.readable_record() if pending else None
        if record and record.request.for_profile:  # training may start vLLM from there
            _activate(other, required=False)


def _activate(home: Home, *, required: bool) -> None:
    from trainready.cli.render.progress import ConsoleReporter
    from trainready.env import first_use

    try:
        evidence = first_use.verify_pending(home, ConsoleReporter(home.log))
        if evidence and not evidence.passed:
            raise first_use.failure(evidence, home)
    except TrainreadyError as error:
        if required:
            _fall_back(home, error)
        else:
            output.labelled("warning", f"`{home.name}` is not active: {error.message}", sys.stderr)
    else:
        output.show_findings(evidence.findings() if evidence else (), sys.stderr)


def _fall_back(home: Home, error: TrainreadyError) -> None:
    """An update that cannot be used here leaves the environment before it in service."""
    active = state.recovered_state(home).active
    if active is None:
        raise error
    output.labelled("warning", f"{error.message}; using environment {active}", sys.stderr)


def verify_pending(home: Home, options: Options) -> Evidence | None:
    """For `verify`. None leaves it to verify the active environment."""
    from trainready.cli.render.progress import ConsoleReporter
    from trainready.env import first_use

    try:
        return first_use.verify_pending(home, ConsoleReporter(home.log), options)
    except first_use.Unsuited as error:
        _fall_back(home, error)
        return None


def require_suitable(home: Home) -> None:
    """Refuses a machine unlike the node that the active environment was built for."""
    active = state.recovered_state(home).active
    if active is not None and numbered(home, active).node_file.exists():
        from trainready.env import first_use

        first_use.require_suitable(home, numbered(home, active))
