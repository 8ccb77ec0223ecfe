"""The raw evidence that the probe collects from a machine. docs/reference/snapshots.md has the format."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from trainready.core import documents
from trainready.core.errors import BadInput

Size = Annotated[int, Meta(ge=0, le=2**63 - 1)]
GPU_LIMIT = Meta(max_length=1024)

PCI_DEVICES = "/sys/bus/pci/devices"
KFD_NODES = "/sys/class/kfd/kfd/topology/nodes"
# The CPU features that a snapshot records.
CPU_FLAGS = re.compile(r"sse4_2|avx2?|fma|f16c|avx512f|avx512_bf16|amx_bf16|asimd|sve2?|bf16")


class Platform(Struct, frozen=True, omit_defaults=True):
    system: str
    machine: str
    release: str = ""
    version: str = ""
    libc: str | None = None


class Command(Struct, frozen=True, omit_defaults=True):
    exit: int | None = None
    stdout: str = ""
    stderr: str = ""
    timeout: bool = False


class NvmlGpu(Struct, frozen=True):
    name: str = "NVIDIA GPU"
    compute_capability: str | None = None
    memory_bytes: Size | None = None
    uuid: str | None = None


class Nvml(Struct, frozen=True, omit_defaults=True):
    driver: str | None = None
    cuda: str | None = None
    gpus: Annotated[tuple[NvmlGpu, ...], GPU_LIMIT] = ()
    error: str | None = None


class AmdSmiGpu(Struct, frozen=True):
    name: str = "AMD GPU"
    gfx: str | None = None
    memory_bytes: Size | None = None


class AmdSmi(Struct, frozen=True, omit_defaults=True):
    rocm: str | None = None
    gpus: Annotated[tuple[AmdSmiGpu, ...], GPU_LIMIT] = ()
    error: str | None = None


class DisplayAdapter(Struct, frozen=True):
    name: str | None = None
    pnp_id: str | None = None
    driver_version: str | None = None
    memory_bytes: Size | None = None


class Cpu(Struct, frozen=True, omit_defaults=True):
    brand: str = ""
    cores: int | None = None
    flags: tuple[str, ...] = ()
    translated: bool = False


class Snapshot(Struct, frozen=True, omit_defaults=True):
    platform: Platform
    env: dict[str, str] = {}
    cpu: Cpu = Cpu()
    memory_bytes: Size | None = None
    devices: dict[str, str] = {}
    nvml: Nvml | None = None
    amdsmi: AmdSmi | None = None
    display_adapters: Annotated[tuple[DisplayAdapter, ...], GPU_LIMIT] = ()
    adapters_error: str | None = None
    commands: dict[str, Command] = {}
    files: Annotated[dict[str, str], Meta(max_length=20_000)] = {}


def read_snapshot(path: Path) -> Snapshot:
    hint = "write one on the machine in question: `trainready snapshot > machine.json`"
    return documents.read(path, Snapshot, BadInput, hint)
