"""Detects AMD GPUs.

KFD, the kernel's compute driver, reports the true target despite masks and overrides. PCI ids fill in where
it has no entry.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import chain

from msgspec.structs import replace

from trainready.core.findings import Finding
from trainready.hardware.detect import amd_tools, faults, masks
from trainready.hardware.detect.bus import (
    VENDOR_IDS,
    BusDevice,
    gpu_from_id,
    integer,
    is_integrated,
    is_named_integrated,
)
from trainready.hardware.machine import MASKS, Gpu, System, gfx_name
from trainready.hardware.manifests import Manifests
from trainready.hardware.snapshot import KFD_NODES, PCI_DEVICES, Snapshot

FRAME_BUFFER_HEAPS = (1, 2)


def detect_gpus(snapshot: Snapshot, system: System, bus: list[BusDevice], manifests: Manifests) -> list[Gpu]:
    """Returns the AMD GPUs that the system lists, with what AMD's tools add and the masks applied."""
    devices = [device for device in bus if device.gpu.vendor == "amd"]
    if system.os in ("windows", "wsl"):
        gpus = [replace(d.gpu, fault=faults.windows_fault(snapshot, system, d)) for d in devices]
    else:
        gpus = _linux_gpus(snapshot, system, devices, manifests)
    kernel_gives_order = system.os == "linux" and bool(gpus)
    runtime, smi = amd_tools.runtime_gpus(snapshot, manifests), amd_tools.amdsmi_gpus(snapshot)
    if not gpus:
        fault = faults.node_fault(snapshot, system, "amd", "/dev/kfd") if system.os == "linux" else None
        gpus = list(runtime) or [replace(gpu, fault=fault) for gpu in smi]
        if not gpus and system.os == "linux" and _has_only_kfd_device(snapshot):
            gpus = [Gpu("amd", "AMD GPU", None, fault=_fault_with_node(snapshot, system, None))]
    listed = _merge_tool_output(gpus, runtime or smi, system)
    if runtime and system.os != "linux":
        for position in listed:
            gpus[position] = _without_driver_fault(gpus[position])
    for position, gpu in enumerate(gpus):
        if is_integrated(gpu.arch, manifests) or is_named_integrated(gpu, manifests):
            gpus[position] = replace(gpu, unified_memory=True)
    _apply_masks(gpus, listed if runtime and not kernel_gives_order else [], snapshot, system)
    return gpus


def _has_only_kfd_device(snapshot: Snapshot) -> bool:
    """Returns whether /dev/kfd is the only sign of a GPU, as in a sandbox that hides /sys."""
    seen = any(path.startswith((PCI_DEVICES, KFD_NODES)) for path in snapshot.files)
    return "/dev/kfd" in snapshot.devices and not seen and not (snapshot.nvml and snapshot.nvml.gpus)


def _without_driver_fault(gpu: Gpu) -> Gpu:
    """Clears a missing-driver fault, for a GPU that the runtime lists despite what Windows says."""
    return replace(gpu, fault=None) if gpu.fault and gpu.fault.code == "driver-missing" else gpu


def _properties(text: str) -> dict[str, int]:
    pairs = (line.partition(" ") for line in text.splitlines())
    return {name: integer(value) or 0 for name, _, value in pairs}


def _kfd_nodes(snapshot: Snapshot) -> Iterator[tuple[dict[str, int], int]]:
    """Yields the properties and the usable memory of each AMD GPU node, in HIP's order."""
    nodes: dict[int, dict[str, int]] = {}
    memory: dict[int, int] = {}
    pattern = re.compile(rf"{KFD_NODES}/(\d{{1,6}})/(mem_banks/\d+/)?properties")
    for path, text in snapshot.files.items():
        if found := pattern.fullmatch(path):
            node, values = int(found[1]), _properties(text)
            if not found[2]:
                nodes[node] = values
            elif values.get("heap_type") in FRAME_BUFFER_HEAPS:
                memory[node] = memory.get(node, 0) + values.get("size_in_bytes", 0)
    for node, values in sorted(nodes.items()):
        # NVIDIA's open driver can add nodes of its own.
        if values.get("simd_count") and VENDOR_IDS.get(values.get("vendor_id", 0)) == "amd":
            yield values, memory.get(node, 0)


def _linux_gpus(snapshot: Snapshot, system: System, bus: list[BusDevice], manifests: Manifests) -> list[Gpu]:
    """Returns the GPUs that KFD lists, followed by the PCI devices that it does not."""
    gpus = []
    by_address = {device.address: device for device in bus}
    unclaimed = dict(by_address)
    for node, memory in _kfd_nodes(snapshot):
        location, device_id = node.get("location_id", 0), node.get("device_id", 0)
        # Always PCI function 0, since KFD numbers the partitions of one GPU in those bits.
        address = f"{node.get('domain', 0):04x}:{location >> 8:02x}:{location >> 3 & 31:02x}.0"
        device = by_address.get(address) or next(
            (d for d in unclaimed.values() if d.device_id == device_id), None
        )
        gpu = _from_pci(device) if device else gpu_from_id(manifests, "amd", device_id)
        unclaimed.pop(device.address if device else None, None)
        memory_bytes = memory if memory and not _is_carve_out(memory, device) else gpu.memory_bytes
        gpus.append(
            replace(
                gpu,
                arch=_kfd_arch(node) or gpu.arch,
                memory_bytes=memory_bytes,
                uuid=f"GPU-{node['unique_id']:016x}" if node.get("unique_id") else None,
                fault=_fault_with_node(snapshot, system, node.get("drm_render_minor")),
                doubt=_no_render_node(snapshot, system),
            )
        )
    described = bool(gpus)
    for device in unclaimed.values():
        fault = _fault_without_node(snapshot, system, device, described)
        gpus.append(replace(_from_pci(device), fault=fault))
    return gpus


def _kfd_arch(node: dict[str, int]) -> str | None:
    """Decodes a node's target version, such as 110501 for gfx1151."""
    target = node.get("gfx_target_version", 0)
    major, minor, stepping = target // 10000, target // 100 % 100, target % 100
    is_valid = 0 < major < 100 and minor < 16 and stepping < 16
    return gfx_name(major, minor, stepping) if is_valid else None


def _is_carve_out(memory: int, device: BusDevice | None) -> bool:
    """Returns whether KFD reports only an APU's reserved VRAM, without its shared RAM, as some kernels do."""
    vram = (device.vram_bytes or 0) if device and device.gpu.unified_memory else 0
    return 0.9 * vram < memory <= vram


def _no_render_node(snapshot: Snapshot, system: System) -> Finding | None:
    """Warns if there is no render node. It is no error, since the snapshot may just be incomplete."""
    if faults.render_nodes(snapshot):
        return None
    finding = faults.not_passed(snapshot, system, "amd", "`/dev/dri`")
    message = "no render node was seen in `/dev/dri`, and ROCm needs one beside `/dev/kfd`"
    return replace(finding, severity="warning", message=message, advice=f"in a sandbox, {finding.advice}")


def _from_pci(device: BusDevice) -> Gpu:
    memory = device.vram_bytes
    if device.gpu.unified_memory:  # its VRAM is only the firmware's carve-out
        memory = max(device.vram_bytes or 0, device.gtt_bytes or 0)
    return replace(device.gpu, memory_bytes=memory or None)


def _fault_with_node(snapshot: Snapshot, system: System, render_minor: int | None) -> Finding | None:
    """Returns why a GPU that has a KFD node cannot be used, if it cannot."""
    if "/dev/kfd" not in snapshot.devices:  # the driver works, so something keeps its node from us
        return faults.not_passed(snapshot, system, "amd", "`/dev/kfd`")
    if fault := faults.node_fault(snapshot, system, "amd", "/dev/kfd"):
        return fault
    if render_minor is None:
        return faults.render_fault(snapshot, system, "amd")
    node = f"/dev/dri/renderD{render_minor}"
    if node not in snapshot.devices and faults.render_nodes(snapshot):  # others were passed, so this was not
        return faults.not_passed(snapshot, system, "amd", f"`{node}`")
    return faults.node_fault(snapshot, system, "amd", node)


def _fault_without_node(
    snapshot: Snapshot, system: System, device: BusDevice, others: bool
) -> Finding | None:
    """Returns why a PCI device has no KFD node. `others` says whether other GPUs have one."""
    if device.module != "amdgpu":
        return faults.module_missing(device.gpu, device.module)
    if others and system.container:  # the kernel hides the nodes of GPUs that were not passed in
        return faults.not_passed(snapshot, system, "amd", "this GPU's node in `/dev/dri`")
    if others or ("/dev/kfd" not in snapshot.devices and not system.container):
        return faults.module_missing(device.gpu, "amdgpu")
    return _fault_with_node(snapshot, system, None)


def _merge_tool_output(gpus: list[Gpu], entries: list[Gpu], system: System) -> list[int]:
    """Updates `gpus` from a tool's entries, and returns their positions in the tool's order."""
    unpaired, listed = list(range(len(gpus))), []
    for entry in entries:
        fitting = chain(
            (position for position in unpaired if gpus[position].name == entry.name),
            (position for position in unpaired if gpus[position].arch == entry.arch),
            (position for position in unpaired if not gpus[position].arch and not gpus[position].legacy),
        )
        position = next(fitting, None)
        if position is not None:
            unpaired.remove(position)
            listed.append(position)
            gpus[position] = _merged(gpus[position], entry, system)
    return listed


def _merged(gpu: Gpu, entry: Gpu, system: System) -> Gpu:
    gpu = replace(gpu, name=entry.name)
    if gpu.arch is None:
        gpu = replace(gpu, arch=entry.arch, unified_memory=gpu.unified_memory or entry.unified_memory)
    # Windows may cap the VRAM that it reports, or leave out an integrated GPU's shared RAM.
    if entry.memory_bytes and (system.os != "linux" or not gpu.memory_bytes):
        gpu = replace(gpu, memory_bytes=entry.memory_bytes, memory_is_floor=False)
    return gpu


def _apply_masks(gpus: list[Gpu], listed: list[int], snapshot: Snapshot, system: System) -> None:
    """Numbers the GPUs and marks the hidden ones. `listed` is a tool's order, used if the kernel has none."""
    env, (rocr, hip, cuda) = snapshot.env, MASKS["amd"]
    order = list(dict.fromkeys([*listed, *masks.runtime_order(gpus)]))
    hip = hip if hip in env else cuda
    if system.os == "windows":  # HIP does not use ROCr there
        if not masks.accept_listing(gpus, order, listed, hip, env):
            masks.number(gpus, order)
            masks.apply_mask(gpus, order, hip, env)
        return
    shown = masks.accept_listing(gpus, order, listed, rocr, env)
    order = listed if shown else masks.apply_mask(gpus, order, rocr, env)
    masks.number(gpus, order)
    masks.apply_mask(gpus, order, hip, env)
