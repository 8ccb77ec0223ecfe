"""Turns a snapshot into a `Machine`. It does no I/O, so a bug report's snapshot replays anywhere."""

from __future__ import annotations

from trainready.hardware.detect import amd, amd_tools, faults, intel, nvidia
from trainready.hardware.detect.bus import display_devices
from trainready.hardware.detect.system import detect_system
from trainready.hardware.machine import Gpu, Machine
from trainready.hardware.manifests import Manifests
from trainready.hardware.snapshot import Snapshot


def detect(snapshot: Snapshot, manifests: Manifests) -> Machine:
    system = detect_system(snapshot)
    bus = display_devices(snapshot, system, manifests)
    amd_gpus = amd.detect_gpus(snapshot, system, bus, manifests)
    bus_is_hidden = not (bus or snapshot.display_adapters or any(gpu.arch for gpu in amd_gpus))
    nvidia_gpus = nvidia.detect_gpus(snapshot, system, bus, manifests, bus_is_hidden=bus_is_hidden)
    gpus = [*amd_gpus, *nvidia_gpus, *intel.detect_gpus(snapshot, system, bus)]
    if system.platform == "macos-aarch64":
        name = snapshot.cpu.brand or "Apple silicon"
        gpus.append(Gpu("apple", name, "apple", snapshot.memory_bytes, unified_memory=True))
    unlisted = None if gpus else faults.adapters_unlisted(snapshot)
    failures = [unlisted] if unlisted else []
    if amd_gpus or unlisted:
        failures += map(faults.probe_failed, amd_tools.failures(snapshot, amd_gpus))
    failures += nvidia.failures(snapshot, system, nvidia_gpus)
    return Machine(
        system=system,
        cpu=snapshot.cpu,
        memory_bytes=snapshot.memory_bytes,
        gpus=tuple(gpus),
        env=snapshot.env,
        rocm_version=amd_tools.rocm_version(snapshot),
        cuda_version=snapshot.nvml.cuda if snapshot.nvml else None,
        wsl_bridge=any(path.endswith("/librocdxg.so") for path in snapshot.files),
        failed_probes=tuple(failures),
        gpu_suspected=bool(unlisted and (snapshot.adapters_error or "radeon" in snapshot.cpu.brand.lower())),
    )
