"""Probes Linux and WSL: reads the kernel's files, then runs the tools of the GPU vendors found there."""

from __future__ import annotations

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from trainready.hardware.snapshot import CPU_FLAGS, KFD_NODES, PCI_DEVICES, Cpu, Platform, Snapshot

assert sys.platform != "win32"

FILES_TO_READ = (
    "etc/os-release",
    "etc/nv_tegra_release",
    "proc/version",
    "proc/cmdline",
    "proc/device-tree/compatible",
    "proc/driver/nvidia/version",
    "sys/module/amdgpu/version",
    "opt/rocm*/.info/version",
    "opt/rocm/core-*/.info/version",
    f"{KFD_NODES[1:]}/*/properties",
    f"{KFD_NODES[1:]}/*/mem_banks/*/properties",
)
MARKER_FILES = (
    "/.dockerenv",
    "/run/.containerenv",
    "/run/secrets/kubernetes.io",
    "/opt/rocm/lib/librocdxg.so",
    "/usr/lib/wsl/lib/libcuda.so.1",
)
PCI_FILES = ("vendor", "device", "class", "uevent", "mem_info_vram_total", "mem_info_gtt_total")
DEVICE_NODES = ("kfd", "dxg", "nvidiactl", "nvidia-uvm", "nvidia[0-9]*", "dri/renderD*")
MAX_FILE_BYTES = 2**16
WINDOWS_DRIVERS = Path("/usr/lib/wsl/drivers")  # Windows' driver store, as WSL mounts it
RADEON_OR_ARC_DRIVER = re.compile(r"[uc]\d{7}\.inf|amd(win|ocl|vlk|xe)|iigd_dch_d", re.I)


def probe(env: dict[str, str]) -> Snapshot:
    uname = os.uname()
    files, devices = _files(), _devices()
    snapshot = Snapshot(
        platform=Platform(uname.sysname, uname.machine, uname.release, uname.version, _libc()),
        env=env,
        cpu=_cpu(),
        memory_bytes=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        devices=devices,
        files=files,
    )
    vendors = {text.strip() for path, text in files.items() if path.endswith("/vendor")}
    wsl = "/dev/dxg" in devices or "microsoft" in uname.release.lower()
    amd = wsl or "0x1002" in vendors or "/dev/kfd" in devices
    nvidia = wsl or "0x10de" in vendors or "/dev/nvidiactl" in devices or "/etc/nv_tegra_release" in files
    if not amd and not nvidia:
        return snapshot
    from trainready.hardware.probe.tools import with_tools

    return with_tools(snapshot, amd=amd, nvidia=nvidia, adapters=wsl, nvml_suffices=wsl and _only_nvidia())


def _only_nvidia() -> bool:
    """Returns whether Windows has only NVIDIA's GPU driver, in which case PowerShell need not be asked."""
    names = [path.name for path in WINDOWS_DRIVERS.glob("*")]
    return any(name.startswith("nv") for name in names) and not any(map(RADEON_OR_ARC_DRIVER.match, names))


def _read(path: Path) -> str | None:
    try:
        with path.open(encoding="utf-8", errors="replace") as file:
            return file.read(MAX_FILE_BYTES)
    except OSError:
        return None


def _files() -> dict[str, str]:
    paths = [
        path
        for pattern in FILES_TO_READ
        for path in (Path("/").glob(pattern) if "*" in pattern else [Path("/", pattern)])
    ]
    for device in Path(PCI_DEVICES).glob("*"):
        if (_read(device / "class") or "").startswith(("0x03", "0x12")):  # displays and accelerators
            paths += [device / name for name in PCI_FILES]
    files = {str(path): text for path in sorted(paths) if (text := _read(path)) is not None}
    return files | {mark: "" for mark in MARKER_FILES if os.path.lexists(mark)}


def _devices() -> dict[str, str]:
    # Never opened: that wakes a sleeping GPU, and hangs on a wedged one.
    nodes = sorted(node for pattern in DEVICE_NODES for node in Path("/dev").glob(pattern))
    return {str(node): "rw" if os.access(node, os.R_OK | os.W_OK) else "denied" for node in nodes}


def _libc() -> str | None:
    with suppress(ValueError, OSError):
        return os.confstr("CS_GNU_LIBC_VERSION")
    return "musl" if any(Path("/lib").glob("ld-musl-*")) else None


def _cpu() -> Cpu:
    text = _read(Path("/proc/cpuinfo")) or ""
    brand = re.search(r"^(?:model name|Model)\s*: (.*)", text, re.M)
    flags = re.search(r"^(?:flags|Features)\s*: (.*)", text, re.M)
    wanted = filter(CPU_FLAGS.fullmatch, flags[1].split() if flags else ())
    return Cpu(brand[1].strip() if brand else "", os.cpu_count(), tuple(wanted))
