"""Builds the findings for a GPU that is present but cannot be used, each with its fix."""

from __future__ import annotations

from trainready.core.errors import Command
from trainready.core.findings import Finding
from trainready.hardware.detect.bus import BusDevice
from trainready.hardware.machine import DRIVER_PAGES, Gpu, System, Vendor
from trainready.hardware.snapshot import Snapshot

DEVICE_FLAGS = {"amd": "--device /dev/kfd --device /dev/dri", "intel": "--device /dev/dri"}


def module_missing(gpu: Gpu, bound: str | None) -> Finding:
    """Reports a GPU that is not bound to its compute driver on Linux. `bound` is the driver that it has."""
    if bound == "vfio-pci":
        message = f"{gpu.title} is bound to `vfio-pci`, which keeps it for a virtual machine"
        return Finding("driver-missing", "error", message, "bind it to its own driver, or train in that VM")
    if bound == "amdgpu":
        message = f"`amdgpu` drives {gpu.title}, and offers this process no compute device for it"
        advice = "unless a job scheduler withholds it, the kernel's log says why"
        return Finding("driver-missing", "error", message, advice, "sudo dmesg | grep -iE 'kfd|amdgpu'")
    state = f"is bound to `{bound}`, which gives no compute device" if bound else "has no kernel driver"
    causes = "a kernel older than the GPU, `nomodeset`, a blacklist or Secure Boot"
    advice, command = {
        "amd": (f"load amdgpu; if that fails, suspect {causes}", "sudo modprobe amdgpu"),
        "nvidia": (
            "install NVIDIA's driver and reboot (Secure Boot refuses unsigned modules); on Ubuntu",
            "sudo ubuntu-drivers install",
        ),
        "intel": ("update the kernel and its firmware, then load the driver", "sudo modprobe -a xe i915"),
    }[gpu.vendor]
    return Finding("driver-missing", "error", f"{gpu.title} {state}", advice, command)


def node_fault(snapshot: Snapshot, system: System, vendor: Vendor, node: str) -> Finding | None:
    """Reports a device node that this user may not open, or that the container lacks."""
    access = snapshot.devices.get(node)
    if access == "denied":
        return denied(snapshot, system, vendor, node)
    return not_passed(snapshot, system, vendor, f"`{node}`") if access is None and system.container else None


def _is_podman(snapshot: Snapshot) -> bool:
    return "/run/.containerenv" in snapshot.files


def not_passed(snapshot: Snapshot, system: System, vendor: Vendor, lacking: str) -> Finding:
    """Reports that the container or sandbox was started without the GPU."""
    podman = _is_podman(snapshot)
    if vendor != "nvidia":
        flags = (
            "--device /dev/dxg -v /usr/lib/wsl:/usr/lib/wsl" if system.os == "wsl" else DEVICE_FLAGS[vendor]
        )
    elif podman:
        flags = "--device nvidia.com/gpu=all"
    else:
        flags = "--runtime nvidia" if system.jetson else "--gpus all"
    message = f"this {'container' if system.container else 'sandbox'} lacks {lacking}"
    command = f"{'podman' if podman else 'docker'} run {flags} ..."
    return Finding("device-not-passed", "error", message, "start it with the GPU, as in", command)


def denied(snapshot: Snapshot, system: System, vendor: Vendor, node: str) -> Finding:
    """Reports that this user lacks permission for a device node."""
    message = f"this user may not open `{node}`, which torch needs to reach the GPU"
    if _is_podman(snapshot):
        advice = "join the device's group on the host, and keep that group in the container"
        command = "podman run --group-add keep-groups ..."
    elif system.container:  # a group's name may have another number here than on the host
        advice = "start the container in the device's group, by its number"
        command = f'docker run --group-add "$(stat -c %g {node})" ...'
    else:
        advice = f"join the group that `ls -l {node}` shows, then log in again; most often"
        command = f'sudo usermod -aG {"video" if vendor == "nvidia" else "render,video"} "$USER"'
    return Finding("device-permission", "error", message, advice, command)


def render_nodes(snapshot: Snapshot) -> list[str]:
    return sorted(node for node in snapshot.devices if node.startswith("/dev/dri/renderD"))


def render_fault(snapshot: Snapshot, system: System, vendor: Vendor) -> Finding | None:
    """Reports a fault if no render node can be opened. It is used when the GPU's own node is unknown."""
    nodes = render_nodes(snapshot)
    if any(snapshot.devices[node] == "rw" for node in nodes):
        return None
    return node_fault(snapshot, system, vendor, nodes[0] if nodes else "/dev/dri")


def windows_fault(snapshot: Snapshot, system: System, device: BusDevice) -> Finding | None:
    """Reports why an adapter that Windows lists cannot be used, on Windows itself or under WSL."""
    gpu = device.gpu
    if device.driverless:
        message = f"Windows runs {gpu.title} on its basic display driver, which cannot compute"
        advice = f"install the driver on Windows, from {DRIVER_PAGES[gpu.vendor]}, and restart"
        return Finding("driver-missing", "error", message, advice)
    if system.os != "wsl" or snapshot.devices.get("/dev/dxg") == "rw":
        return None
    return node_fault(snapshot, system, gpu.vendor, "/dev/dxg") or Finding(
        "wsl-runtime-missing",
        "error",
        "WSL has no `/dev/dxg`, its way to the GPU: this is WSL 1, or an old WSL 2",
        "in PowerShell, convert the distribution with `wsl --set-version NAME 2`, and update WSL",
        "wsl --update",
    )


def probe_failed(failure: str) -> Finding:
    advice = "nothing, if verification passes; if it fails, restart, and then reinstall the driver"
    return Finding("probe-failed", "warning", f"{failure}; other evidence was used", advice)


def adapters_unlisted(snapshot: Snapshot) -> Finding | None:
    """Warns if Windows' list of adapters could not be read. Under WSL, /dev/dxg without adapters means so."""
    if snapshot.display_adapters or not (snapshot.adapters_error or "/dev/dxg" in snapshot.devices):
        return None
    cause = f" ({snapshot.adapters_error})" if snapshot.adapters_error else ""
    message = f"Windows' list of adapters was not read{cause}, so this CPU build may overlook a GPU"
    advice = "check that `powershell.exe` runs here, or in a container `nvidia-smi` or `rocminfo`; then run"
    return Finding("probe-failed", "warning", message, advice, Command("install"))
