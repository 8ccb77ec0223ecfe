import ctypes
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.probe.stand_ins import Registry, tool, windows_module
from trainready.core import documents
from trainready.hardware.snapshot import CPU_FLAGS, DisplayAdapter, Platform

pytestmark = pytest.mark.linux

SYSTEM = r"HKLM\SYSTEM\CurrentControlSet"
DISPLAY = "{4d36e968-e325-11ce-bfc1-08002be10318}"
RADEON = r"PCI\VEN_1002&DEV_7550&SUBSYS_75501002&REV_C0\6&2B3C4D5E&0&00000009"
GEFORCE = r"PCI\VEN_10DE&DEV_2684&SUBSYS_889D1043&REV_A1\4&1&0&0008"


class Pc:
    """As kernel32 and cfgmgr32."""

    def __init__(self):
        self.registry, self.present, self.mode, self.failure = Registry(), [r"ACPI\PNP0A08\0"], 0, 0
        self.registry.put(
            r"HKLM\HARDWARE\DESCRIPTION\System\CentralProcessor\0", {"ProcessorNameString": "Ryzen 7   "}
        )
        self.built_on("AMD64")

    def built_on(self, arch):
        self.registry.put(rf"{SYSTEM}\Control\Session Manager\Environment", {"PROCESSOR_ARCHITECTURE": arch})

    def card(self, device, name, present=True, **sizes):
        driver = rf"{DISPLAY}\{len(self.registry.keys):04}"
        self.registry.put(rf"{SYSTEM}\Enum\{device}", {"ClassGUID": DISPLAY, "Driver": driver})
        values = {f"HardwareInformation.{key}": size for key, size in sizes.items()}
        values |= {"DriverDesc": name, "DriverVersion": "32.0.31041.1004"}
        self.registry.put(rf"{SYSTEM}\Control\Class\{driver}", values)
        self.present += [device] * present

    def CM_Get_Device_ID_List_SizeW(self, size, _, flags):
        size.contents.value = len("\0".join(self.present)) + 2
        return self.failure

    def CM_Get_Device_ID_ListW(self, _, buffer, length, flags):
        assert (flags, length) == (0x100, len(buffer))
        text = "\0".join(self.present)
        buffer[: len(text)] = text
        return 0

    def GlobalMemoryStatusEx(self, status):
        assert status.contents.dwLength == 64
        ctypes.cast(status, ctypes.POINTER(ctypes.c_uint64))[1] = 32 * 2**30
        return 1

    def IsProcessorFeaturePresent(self, feature):
        return feature <= 40

    def SetErrorMode(self, mode):
        old, self.mode = self.mode, mode
        return old


@pytest.fixture
def pc(monkeypatch, tmp_path):
    pc = Pc()
    version = SimpleNamespace(major=10, minor=0, build=26100, product_type=1)
    monkeypatch.setattr(sys, "getwindowsversion", lambda: version, raising=False)
    monkeypatch.setattr(sysconfig, "get_platform", lambda: "win-amd64")
    monkeypatch.setenv("PATH", str(tmp_path / "tools"))
    module = windows_module(
        monkeypatch, "trainready.hardware.probe.windows", pc.registry, kernel32=pc, cfgmgr32=pc
    )
    pc.probe = lambda: module.probe({})
    return pc


def test_a_radeon_is_planned_for_and_a_card_that_was_taken_out_is_not(pc, user, tmp_path, monkeypatch):
    pc.card(GEFORCE, "NVIDIA GeForce RTX 4090", present=False)
    pc.card(RADEON, "AMD Radeon RX 9070 XT", qwMemorySize=16 * 2**30, MemorySize=2**32 - 2**20)
    tool(tmp_path / "HIP SDK/bin", "hipInfo", "echo gcnArchName: gfx1201")
    monkeypatch.setenv("HIP_PATH", str(tmp_path / "HIP SDK"))
    snapshot = pc.probe()
    assert snapshot.platform == Platform("Windows", "AMD64", "11", "10.0.26100")
    assert (snapshot.cpu.brand, snapshot.cpu.flags) == ("Ryzen 7", ("sse4_2", "avx", "avx2"))
    assert (snapshot.memory_bytes, snapshot.amdsmi, pc.mode) == (32 * 2**30, None, 0)
    assert snapshot.commands["hipInfo"].stdout == "gcnArchName: gfx1201\n"
    assert snapshot.display_adapters == (
        DisplayAdapter("AMD Radeon RX 9070 XT", RADEON, "32.0.31041.1004", 16 * 2**30),
    )
    documents.write(tmp_path / "machine.json", snapshot)
    plan = user.json("plan", "--offline", "--machine", "machine.json")
    assert (plan["backend"], plan["targets"]) == ("rocm", ["gfx1201"])


@pytest.mark.parametrize(
    ("sizes", "memory"),
    [
        ({"qwMemorySize": (24 * 2**30).to_bytes(8, "little")}, 24 * 2**30),
        ({"MemorySize": (2**31).to_bytes(4, "little")}, 2**31),
        ({"qwMemorySize": 2**64 - 1, "MemorySize": "much"}, None),
    ],
)
def test_drivers_store_the_memory_in_several_ways(pc, sizes, memory):
    pc.card(RADEON, "AMD Radeon", **sizes)
    assert pc.probe().display_adapters[0].memory_bytes == memory


def test_a_card_with_no_driver_at_all_is_found_by_its_pci_class(pc):
    values = {"CompatibleIDs": [r"PCI\VEN_10DE", r"PCI\CC_0302"], "DeviceDesc": "@pci.sys,#3;3D Controller"}
    pc.registry.put(rf"{SYSTEM}\Enum\{GEFORCE}", values)
    pc.present.append(GEFORCE)
    assert pc.probe().display_adapters == (DisplayAdapter("3D Controller", GEFORCE),)


@pytest.mark.parametrize(
    ("native", "python", "expected"),
    [
        ("ARM64", "win-amd64", ("AMD64", True)),
        ("ARM64", "win-arm64", ("ARM64", False)),
        ("AMD64", "win32", ("AMD64", False)),
    ],
)
def test_emulation_is_told_from_the_real_processor(pc, monkeypatch, native, python, expected):
    pc.built_on(native)
    monkeypatch.setattr(sysconfig, "get_platform", lambda: python)
    snapshot = pc.probe()
    assert (snapshot.platform.machine, snapshot.cpu.translated) == expected


@pytest.mark.slow
def test_py_cpuinfo_is_asked_when_windows_reports_no_cpu_features(pc, monkeypatch):
    monkeypatch.setattr("trainready.hardware.probe.tools.DEADLINE_SECONDS", 60)
    pc.IsProcessorFeaturePresent = lambda feature: False
    snapshot = pc.probe()
    on_linux = set(Path("/proc/cpuinfo").read_text().split())
    in_cpuid = {"sse4_2", "avx", "avx2", "fma", "f16c", "avx512f"}  # all that py-cpuinfo can know on Windows
    assert on_linux & in_cpuid <= set(snapshot.cpu.flags) <= set(filter(CPU_FLAGS.fullmatch, on_linux))
    assert "cpuinfo" not in snapshot.commands


def test_powershell_is_asked_only_when_plug_and_play_fails(pc, tmp_path):
    tool(tmp_path / "tools", "powershell.exe", """echo '[{"name": "From WMI"}]'""")
    assert pc.probe().display_adapters == ()
    pc.failure = 0x13
    assert pc.probe().display_adapters == (DisplayAdapter("From WMI"),)
