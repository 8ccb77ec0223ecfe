"""Detects NVIDIA GPUs from NVML, or from PCI ids and the kernel module if NVML does not answer."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from trainready.core.findings import Finding
from trainready.core.versions import numbers
from trainready.hardware.detect import faults, masks
from trainready.hardware.detect.bus import BusDevice, find_chip, is_integrated
from trainready.hardware.machine import Gpu, System
from trainready.hardware.manifests import Manifests
from trainready.hardware.snapshot import Nvml, NvmlGpu, Snapshot

NO_LIBRARY = re.compile(r"not found|no such file|cannot open shared|(could ?n.t|could not) (find|load)", re.I)
NO_DEVICE = re.compile(r"no devices", re.I)
NO_DRIVER = re.compile(r"not loaded|couldn.t communicate", re.I)
DRIVER_REFUSES = re.compile(r"mismatch|blocked|unknown error|permission|gpu is lost", re.I)


def detect_gpus(
    snapshot: Snapshot, system: System, bus: list[BusDevice], manifests: Manifests, *, bus_is_hidden: bool
) -> list[Gpu]:
    """Returns the NVIDIA GPUs. If `bus_is_hidden`, a loaded driver counts as evidence of one."""
    nvml = snapshot.nvml or Nvml()
    devices = [device for device in bus if device.gpu.vendor == "nvidia"]
    fault = _mismatch(snapshot, system) or _denied(snapshot, system)
    gpus = [
        replace(_with_arch_from_bus(_from_nvml(gpu, manifests), devices), fault=fault) for gpu in nvml.gpus
    ]
    if system.jetson and not gpus:
        gpus = [_jetson(snapshot, system, manifests)]
    elif (
        not gpus
        and not devices
        and (_module_version(snapshot) or (bus_is_hidden and _driver_seems_loaded(snapshot, system)))
    ):
        # The module loads only beside a GPU.
        devices = [BusDevice(Gpu("nvidia", "NVIDIA GPU", None), 0, module="nvidia")]
    gpus += [replace(each.gpu, fault=_fault(snapshot, system, each)) for each in _unlisted(devices, gpus)]
    gpus = [_with_driver_and_memory(gpu, snapshot, system) for gpu in gpus]
    order = masks.runtime_order(gpus)
    if snapshot.env.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":  # CUDA counts the fastest first
        order.sort(key=lambda position: -int((gpus[position].arch or "sm_0")[3:]))
    masks.number(gpus, order)
    masks.apply_mask(gpus, order, "CUDA_VISIBLE_DEVICES", snapshot.env)
    return [replace(gpu, mask_value=gpu.uuid or gpu.mask_value) for gpu in gpus]


def _driver_seems_loaded(snapshot: Snapshot, system: System) -> bool:
    """Returns whether there are signs of a running driver. Installed tools alone do not count."""
    nvml = snapshot.nvml
    error = (nvml and nvml.error) or ""
    if (nvml and not error) or NO_DEVICE.search(error) or NO_DRIVER.search(error):
        return False
    return bool(DRIVER_REFUSES.search(error)) or (
        system.os == "linux" and "/dev/nvidiactl" in snapshot.devices
    )


def _from_nvml(gpu: NvmlGpu, manifests: Manifests) -> Gpu:
    capability = re.fullmatch(r"([1-9]\d?)\.(\d)", gpu.compute_capability or "", re.ASCII)
    arch = f"sm_{capability[1]}{capability[2]}" if capability else None
    unified = is_integrated(arch, manifests)
    return Gpu("nvidia", gpu.name, arch, gpu.memory_bytes, unified_memory=unified, uuid=gpu.uuid)


def _with_driver_and_memory(gpu: Gpu, snapshot: Snapshot, system: System) -> Gpu:
    """Adds the driver's version and, for an integrated GPU, the machine's RAM."""
    stated = snapshot.nvml.driver if snapshot.nvml else None
    driver = system.l4t or stated or _module_version(snapshot) or _windows_driver(gpu.driver)
    memory = gpu.memory_bytes or (snapshot.memory_bytes if gpu.unified_memory else None)
    return replace(gpu, driver=driver if numbers(driver or "") else None, memory_bytes=memory)


def _with_arch_from_bus(gpu: Gpu, devices: list[BusDevice]) -> Gpu:
    """Takes the architecture from the PCI id, since old drivers report no compute capability."""
    if gpu.arch or len({device.gpu.arch for device in devices}) != 1:
        return gpu
    chip = devices[0].gpu
    return replace(gpu, arch=chip.arch, legacy=chip.legacy, unified_memory=chip.unified_memory)


def _unlisted(devices: list[BusDevice], listed: list[Gpu]) -> list[BusDevice]:
    """Returns the devices that NVML does not list, matched by architecture since it gives no address."""
    remaining = Counter(gpu.arch for gpu in listed)
    unpaired = []
    for device in sorted(devices, key=lambda device: device.module != "nvidia"):
        if remaining[device.gpu.arch]:
            remaining[device.gpu.arch] -= 1
        else:
            unpaired.append(device)
    return unpaired[remaining.total() :]


def _jetson(snapshot: Snapshot, system: System, manifests: Manifests) -> Gpu:
    """Identifies a Jetson by its SoC, or else its CPU cores, or else its release of Jetson Linux."""
    socs = re.findall(r"tegra\d+", snapshot.files.get("/proc/device-tree/compatible", ""))
    signs = [*socs, *re.findall(r"[A-Z]\w{4,}", snapshot.cpu.brand), f"R{(system.l4t or '').split('.')[0]}"]
    found = next(filter(None, (find_chip(manifests, "nvidia", sign) for sign in signs)), None)
    gpu = Gpu("nvidia", "NVIDIA Jetson", None, unified_memory=True)
    if found:
        gpu = replace(gpu, name=f"NVIDIA {found[1]}", arch=found[0].arch, legacy=found[0].legacy)
    return replace(gpu, fault=faults.node_fault(snapshot, system, "nvidia", "/dev/nvidiactl"))


def _module_version(snapshot: Snapshot) -> str | None:
    found = re.search(r"\s(\d{2,4}\.\d+(\.\d+)?)\s", snapshot.files.get("/proc/driver/nvidia/version", ""))
    return found[1] if found else None


def _windows_driver(store_version: str | None) -> str | None:
    """Converts Windows' form of a driver version, such as `32.0.15.8157`, to NVIDIA's: 581.57."""
    parts = numbers(store_version or "")
    return f"{parts[2] % 10}{parts[3] // 100:02}.{parts[3] % 100:02}" if len(parts) == 4 else None


def _mismatch(snapshot: Snapshot, system: System) -> Finding | None:
    """Reports NVIDIA libraries whose version differs from the kernel module's."""
    nvml, module = snapshot.nvml or Nvml(), _module_version(snapshot)
    differ = module and nvml.driver and numbers(module) != numbers(nvml.driver) and not system.jetson
    if not differ and "mismatch" not in (nvml.error or "").lower():
        return None
    if system.os == "wsl" or system.container:  # both get the driver's libraries from their host
        message = "an NVIDIA driver's libraries that are installed here differ from the host's driver"
        advice = "remove NVIDIA's driver packages from this system; if it has none, restart the host"
        return Finding("driver-mismatch", "error", message, advice)
    message = f"NVIDIA's libraries differ from the loaded kernel module{f' ({module})' if module else ''}"
    advice = "after an update, restart; if that does not help, reinstall the driver"
    return Finding(
        "driver-mismatch", "error", message, advice, None if system.os == "windows" else "sudo reboot"
    )


def _denied(snapshot: Snapshot, system: System) -> Finding | None:
    refused = "permission" in ((snapshot.nvml or Nvml()).error or "").lower() and system.os == "linux"
    if refused or snapshot.devices.get("/dev/nvidiactl") == "denied":
        return faults.denied(snapshot, system, "nvidia", "/dev/nvidiactl")
    return None


def _fault(snapshot: Snapshot, system: System, device: BusDevice) -> Finding | None:
    """Returns why NVML does not list a device, if the snapshot shows it."""
    nvml = snapshot.nvml or Nvml()
    if system.os in ("windows", "wsl"):
        fault = faults.windows_fault(snapshot, system, device)
        return fault if fault or system.os == "windows" or nvml.gpus else _wsl_fault(snapshot, system)
    if device.module != "nvidia":
        return faults.module_missing(device.gpu, device.module)
    if nvml.gpus:
        message = f"the driver does not offer {device.gpu.title} to this process"
        return Finding("device-not-passed", "error", message, "give the container or the job this GPU")
    fault = _denied(snapshot, system) or _mismatch(snapshot, system)
    fault = fault or faults.node_fault(snapshot, system, "nvidia", "/dev/nvidiactl")
    if fault or not NO_LIBRARY.search(nvml.error or ""):
        return fault
    if system.container:
        return faults.not_passed(snapshot, system, "nvidia", "the libraries of NVIDIA's driver")
    message = "NVIDIA's kernel module is loaded, and its libraries (libnvidia-ml, libcuda) are missing"
    return Finding("driver-missing", "error", message, "install the whole of NVIDIA's driver")


def _wsl_fault(snapshot: Snapshot, system: System) -> Finding | None:
    error = (snapshot.nvml or Nvml()).error or ""
    if not NO_LIBRARY.search(error) and (error or "/usr/lib/wsl/lib/libcuda.so.1" in snapshot.files):
        return _mismatch(snapshot, system)
    if system.container:
        return faults.not_passed(snapshot, system, "nvidia", "the libraries of NVIDIA's driver")
    message = "WSL lacks NVIDIA's libraries, which the Windows driver puts in /usr/lib/wsl/lib"
    advice = "update the driver on Windows, never inside WSL, then in PowerShell"
    return Finding("wsl-runtime-missing", "error", message, advice, "wsl --update; wsl --shutdown")


def failures(snapshot: Snapshot, system: System, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    nvml = snapshot.nvml
    if not nvml or system.jetson or all(gpu.fault for gpu in gpus):  # older Jetsons have no NVML
        return
    if nvml.error and not NO_DEVICE.search(nvml.error):
        yield faults.probe_failed(f"NVML failed: {nvml.error}")
    elif not nvml.gpus:
        message = "NVIDIA's driver answers and lists no GPU, so torch will find none; other evidence was used"
        if system.os != "linux":
            yield Finding("probe-failed", "warning", message, "enable the GPU in Device Manager")
            return
        advice = (
            "unless a container or a job scheduler withholds it, the driver could not start it "
            "(the newest cards need the open kernel modules); the kernel's log says why"
        )
        yield Finding("probe-failed", "warning", message, advice, "sudo dmesg | grep NVRM")
