"""Detects Intel GPUs from their PCI ids."""

from __future__ import annotations

from msgspec.structs import replace

from trainready.hardware.detect import faults, masks
from trainready.hardware.detect.bus import BusDevice
from trainready.hardware.machine import Gpu, System
from trainready.hardware.snapshot import Snapshot

PROCESSOR_GRAPHICS = "0000:00:02.0"  # the address of every Intel iGPU


def detect_gpus(snapshot: Snapshot, system: System, bus: list[BusDevice]) -> list[Gpu]:
    gpus = [_gpu(snapshot, system, device) for device in bus if device.gpu.vendor == "intel"]
    order = sorted(masks.runtime_order(gpus), key=lambda position: gpus[position].unified_memory)
    masks.number(gpus, order)
    if snapshot.env.get("ZE_AFFINITY_MASK"):  # unlike the others, an empty one hides nothing
        masks.apply_mask(gpus, order, "ZE_AFFINITY_MASK", snapshot.env)
    return gpus


def _gpu(snapshot: Snapshot, system: System, device: BusDevice) -> Gpu:
    gpu = device.gpu
    if gpu.legacy:
        return gpu
    if gpu.arch is None and device.address == PROCESSOR_GRAPHICS:
        gpu = replace(gpu, unified_memory=True)
    if system.os in ("windows", "wsl"):
        fault = faults.windows_fault(snapshot, system, device)
    elif device.module in ("i915", "xe"):
        fault = faults.render_fault(snapshot, system, "intel")
    else:
        fault = faults.module_missing(gpu, device.module)
    if gpu.unified_memory and snapshot.memory_bytes:  # Intel's drivers share half of the RAM by default
        gpu = replace(gpu, memory_bytes=snapshot.memory_bytes // 2, memory_is_floor=False)
    return replace(gpu, fault=fault)
