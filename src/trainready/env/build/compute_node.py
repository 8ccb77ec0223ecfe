"""Environments that are built on a cluster's login node for its compute nodes.

Such a generation stays pending and unverified, until a command first uses it on a suitable node.
"""

from __future__ import annotations

from contextlib import suppress

from msgspec import Struct

from trainready.core import documents
from trainready.core.errors import Damaged
from trainready.core.home import Home
from trainready.env.store import state
from trainready.env.store.generation import Generation, Record, numbered
from trainready.hardware.machine import BACKEND_OF, Machine
from trainready.hardware.snapshot import Snapshot

# The fields of a candidate that depend on a machine's other GPUs and on the user's variables there.
SET_ON_NODE = ("env", "unset_env", "seen_env", "env_reasons")


class Node(Struct, frozen=True):
    """The machine that a generation was built for, as the user described it."""

    name: str  # what `--for` was given, or the name of the snapshot's file
    snapshot: Snapshot | None = None

    @property
    def title(self) -> str:
        return f"the machine in {self.name}" if self.snapshot else self.name


def built_for(generation: Generation) -> Node | None:
    with suppress(Damaged):
        return documents.read(generation.node_file, Node, Damaged, "")
    return None


def mark(generation: Generation, node: Node) -> None:
    documents.write(generation.node_file, node)


def pending(home: Home) -> Generation | None:
    """Returns the generation that waits for its first use on a compute node."""
    waiting = state.waiting_generation(home)
    return waiting if waiting and waiting.node_file.exists() else None


def latest(home: Home) -> Generation | None:
    """Returns the generation that the next change starts from: the pending one, or else the active one."""
    number = state.recovered_state(home).active
    return pending(home) or (None if number is None else numbered(home, number))


def planned_gpus(machine: Machine, record: Record) -> list[int]:
    """Returns the numbers of this machine's GPUs that the generation was built for."""
    return [
        number
        for number, gpu in enumerate(machine.gpus)
        if BACKEND_OF[gpu.vendor] == record.candidate.backend
        if gpu.arch in record.archs or not record.archs
    ]


def absent_node(home: Home, machine: Machine) -> Node | None:
    """Returns the node that the environment was built for, if this machine lacks that node's GPU."""
    generation = latest(home)
    record = generation.readable_record() if generation else None
    if not generation or not record or record.candidate.backend == "cpu" or planned_gpus(machine, record):
        return None
    return built_for(generation)
