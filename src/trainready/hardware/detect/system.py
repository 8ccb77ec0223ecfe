"""Detects the operating system and the processor's real architecture."""

from __future__ import annotations

import re

from trainready.hardware.machine import System
from trainready.hardware.snapshot import Snapshot

ARCH_SPELLINGS = {"amd64": "x86_64", "x64": "x86_64", "arm64": "aarch64"}
CONTAINER_MARKS = ("/.dockerenv", "/run/.containerenv", "/run/secrets/kubernetes.io")


def detect_system(snapshot: Snapshot) -> System:
    platform = snapshot.platform
    kind = platform.system.lower()
    arch = ARCH_SPELLINGS.get(platform.machine.lower(), platform.machine.lower())
    # macOS and Windows also run Arm programs. An emulated Linux has only its x86 libraries.
    if snapshot.cpu.translated and kind in ("darwin", "windows"):
        arch = "aarch64"
    if kind == "darwin":
        return System("macos", arch, f"macOS {platform.version}", platform.version)
    if kind == "windows":
        return System("windows", arch, f"Windows {platform.release}", platform.version)
    kernel = f"{platform.release} {snapshot.files.get('/proc/version', '')}".lower()
    pretty = re.search(r'^PRETTY_NAME="?([^"\r\n]+)', snapshot.files.get("/etc/os-release", ""), re.M)
    # A self-built WSL kernel need not say so, and /dev/dxg exists nowhere else.
    wsl = kind == "linux" and ("microsoft" in kernel or "/dev/dxg" in snapshot.devices)
    l4t = re.match(r"# R(\d+) \D*([\d.]+)", snapshot.files.get("/etc/nv_tegra_release", ""), re.ASCII)
    return System(
        os="wsl" if wsl else kind,
        arch=arch,
        name=pretty[1] if pretty else platform.system,
        release=platform.release,
        libc=platform.libc or None,
        container=any(mark in snapshot.files for mark in CONTAINER_MARKS),
        jetson="/etc/nv_tegra_release" in snapshot.files or "-tegra" in platform.release,
        l4t=f"{l4t[1]}.{l4t[2]}" if l4t else None,
    )
