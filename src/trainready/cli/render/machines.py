"""Describes a machine as table rows."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby

from trainready.core.text import joined, memory_size
from trainready.hardware.machine import Gpu, Machine


def machine_rows(machine: Machine, selected: tuple[int, ...] | None = None) -> Iterator[tuple[str, str]]:
    """Yields the system, the CPU and the GPUs. `selected` has the numbers of the GPUs that a plan uses."""
    system, cpu = machine.system, machine.cpu
    wsl = "under WSL" if system.os == "wsl" else None
    container = "in a container" if system.container else None
    yield "System", joined(system.name, system.arch, system.libc, wsl, container)
    cores = f"{cpu.cores} cores" if cpu.cores else None
    memory = f"{memory_size(machine.memory_bytes)} of memory" if machine.memory_bytes else None
    yield "CPU", joined(cpu.brand, cores, memory) or "unknown"
    yield from _gpu_rows(machine, selected)
    if machine.cuda_version:
        yield "CUDA", f"the driver supports {machine.cuda_version}"
    if machine.rocm_version:
        yield "ROCm", f"{machine.rocm_version} on the system; an environment brings its own"


def _gpu_rows(machine: Machine, selected: tuple[int, ...] | None) -> Iterator[tuple[str, str]]:
    """Yields one row for each run of identical GPUs."""
    if not machine.gpus:
        yield "GPU", "none"

    def description(number: int) -> str:
        text = _describe_gpu(machine.gpus[number])
        if selected is None:
            return text
        return joined(text, "selected" if number in selected else "not used")

    for text, run in groupby(range(len(machine.gpus)), key=description):
        first, *rest = run
        yield (f"GPU {first}-{rest[-1]}" if rest else f"GPU {first}"), text


def _describe_gpu(gpu: Gpu) -> str:
    parts = [gpu.name, gpu.arch]
    if gpu.memory_bytes:
        at_least = "at least " if gpu.memory_is_floor else ""
        shared = " shared" if gpu.unified_memory else ""
        parts.append(f"{at_least}{memory_size(gpu.memory_bytes)}{shared}")
    if gpu.driver:
        parts.append(f"driver {gpu.driver}")
    if gpu.hidden_by:
        parts.append(f"hidden by {gpu.hidden_by}")
    if gpu.fault:
        parts.append(f"not accessible ({gpu.fault.code})")
    return joined(*parts)
