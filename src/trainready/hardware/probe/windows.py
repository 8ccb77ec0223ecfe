"""Probes Windows through Plug and Play and the registry, which need neither elevation nor PowerShell."""

from __future__ import annotations

import ctypes
import os
import sys
import sysconfig

from trainready.hardware.probe.tools import with_tools
from trainready.hardware.snapshot import Cpu, DisplayAdapter, Platform, Snapshot

assert sys.platform == "win32"

import winreg  # noqa: E402

CONTROL_SET = r"SYSTEM\CurrentControlSet"
PROCESSOR = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
DISPLAY_CLASS = "{4d36e968-e325-11ce-bfc1-08002be10318}"
CM_GETIDLIST_FILTER_PRESENT = 0x100
PROCESSOR_FEATURES = {"sse4_2": 38, "avx": 39, "avx2": 40, "avx512f": 41}
NO_ERROR_DIALOGS = 0x1 | 0x2  # SEM_FAILCRITICALERRORS, SEM_NOGPFAULTERRORBOX
WORKSTATION, FIRST_BUILD_OF_11 = 1, 22000


class MemoryStatus(ctypes.Structure):
    _fields_ = (
        ("dwLength", ctypes.c_uint32),
        ("dwMemoryLoad", ctypes.c_uint32),
        ("ullTotalPhys", ctypes.c_uint64),
        ("unread", ctypes.c_uint64 * 6),
    )


def probe(env: dict[str, str]) -> Snapshot:
    kernel = ctypes.WinDLL("kernel32")
    # Only this registry key tells an emulated process the real architecture.
    native = _text(rf"{CONTROL_SET}\Control\Session Manager\Environment", "PROCESSOR_ARCHITECTURE")
    machine = "ARM64" if sysconfig.get_platform() == "win-arm64" else "AMD64"
    flags = tuple(name for name, code in PROCESSOR_FEATURES.items() if kernel.IsProcessorFeaturePresent(code))
    brand = _text(PROCESSOR, "ProcessorNameString") or ""
    memory = MemoryStatus(dwLength=ctypes.sizeof(MemoryStatus))
    devices = _present_devices()
    snapshot = Snapshot(
        platform=_platform("x86" if native == "x86" else machine),
        env=env,
        cpu=Cpu(brand, os.cpu_count(), flags, translated=native == "ARM64" and machine != "ARM64"),
        memory_bytes=memory.ullTotalPhys if kernel.GlobalMemoryStatusEx(ctypes.pointer(memory)) else None,
        display_adapters=tuple(map(_adapter, filter(_is_display, devices))),
    )
    found = " ".join(adapter.pnp_id or "" for adapter in snapshot.display_adapters).upper()
    # Children inherit this, so that a tool which crashes or lacks a DLL ends, and shows no dialog.
    mode = kernel.SetErrorMode(NO_ERROR_DIALOGS)
    try:
        return with_tools(
            snapshot,
            amd="VEN_1002" in found or not found,
            nvidia=True,  # a card in compute mode, or in a container, may not be a display adapter
            adapters=not devices,
            # Older Windows, such as Server 2019, reports none of these features. py-cpuinfo takes
            # over a second, so it runs only there.
            cpu_flags=not flags and native == "AMD64",
        )
    finally:
        kernel.SetErrorMode(mode)


def _platform(machine: str) -> Platform:
    version = sys.getwindowsversion()
    release = "11" if version.build >= FIRST_BUILD_OF_11 else str(version.major)
    number = f"{version.major}.{version.minor}.{version.build}"
    return Platform("Windows", machine, release if version.product_type == WORKSTATION else "Server", number)


def _value(key: str, name: str) -> object:
    try:
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, key) as opened:
            return winreg.QueryValueEx(opened, name)[0]
    except OSError:
        return None


def _text(key: str, name: str) -> str | None:
    value = _value(key, name)
    return value.strip() if isinstance(value, str) else None


def _present_devices() -> list[str]:
    """Returns the ids of the devices that are present. The registry also lists those that were removed."""
    manager, size = ctypes.WinDLL("cfgmgr32"), ctypes.c_uint32()
    if manager.CM_Get_Device_ID_List_SizeW(ctypes.pointer(size), None, CM_GETIDLIST_FILTER_PRESENT):
        return []
    ids = ctypes.create_unicode_buffer(size.value + 4096)  # a device may arrive between the two calls
    if manager.CM_Get_Device_ID_ListW(None, ids, len(ids), CM_GETIDLIST_FILTER_PRESENT):
        return []
    return list(filter(None, ctypes.wstring_at(ids, len(ids)).split("\0")))


def _is_display(device: str) -> bool:
    key = rf"{CONTROL_SET}\Enum\{device}"
    if (_text(key, "ClassGUID") or "").lower() == DISPLAY_CLASS:
        return True
    compatible = _value(key, "CompatibleIDs")  # a second card with no driver has only its PCI class
    return isinstance(compatible, list) and any(each.upper().startswith(r"PCI\CC_03") for each in compatible)


def _adapter(device: str) -> DisplayAdapter:
    key = rf"{CONTROL_SET}\Enum\{device}"
    driver = rf"{CONTROL_SET}\Control\Class\{_text(key, 'Driver')}"
    name = _text(driver, "DriverDesc") or (_text(key, "DeviceDesc") or "").rpartition(";")[2]
    sizes = (_value(driver, f"HardwareInformation.{each}") for each in ("qwMemorySize", "MemorySize"))
    memory = next(filter(None, map(_size, sizes)), None)
    return DisplayAdapter(name or None, device, _text(driver, "DriverVersion"), memory)


def _size(value: object) -> int | None:
    number = int.from_bytes(value, "little") if isinstance(value, bytes) else value
    return number if isinstance(number, int) and 0 <= number < 2**63 else None
