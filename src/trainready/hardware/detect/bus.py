"""Lists the GPUs that are physically present, with or without a driver, from PCI or Windows' adapters."""

from __future__ import annotations

import re
from collections.abc import Iterator

from msgspec import Struct

from trainready.hardware.machine import Gpu, System, Vendor
from trainready.hardware.manifests import Chip, Manifests
from trainready.hardware.snapshot import PCI_DEVICES, Snapshot

VENDOR_IDS: dict[int, Vendor] = {0x1002: "amd", 0x10DE: "nvidia", 0x8086: "intel"}
VENDOR_NAMES = {"amd": "AMD", "nvidia": "NVIDIA", "intel": "Intel"}
BRANDS = re.compile(r"\b(AMD|Radeon|NVIDIA|GeForce|Intel)\b", re.I)
DISPLAY_CLASS, ACCELERATOR_CLASS = 0x03, 0x12
CAPPED_MEMORY = range(2**32 - 2**21, 2**32 + 1)  # the sizes that a saturated 32-bit field gives


class BusDevice(Struct, frozen=True):
    gpu: Gpu  # as far as the bus tells
    device_id: int
    address: str | None = None
    module: str | None = None  # the bound kernel driver
    vram_bytes: int | None = None
    gtt_bytes: int | None = None
    driverless: bool = False  # on Windows: no driver of the vendor's


def integer(text: str | None, base: int = 10) -> int | None:
    try:
        value = int((text or "")[:40], base)
    except ValueError:
        return None
    return value if 0 <= value < 2**64 else None


def find_chip(manifests: Manifests, vendor: Vendor, key: str) -> tuple[Chip, str] | None:
    """Returns a device's manifest row and name. An exact id wins over a range."""
    chips = [chip for chip in manifests.chip if chip.vendor == vendor]
    for chip in chips:
        if key in chip.devices:
            return chip, chip.devices[key]
    if not re.fullmatch("[0-9a-f]{4}", key):
        return None
    for chip in chips:
        for span, name in chip.devices.items():
            if "-" in span and span[:4] <= key <= span[5:]:
                return chip, name
    return None


def is_integrated(arch: str | None, manifests: Manifests) -> bool:
    """Returns whether all chips of this architecture are integrated GPUs."""
    family = [chip.integrated for chip in manifests.chip if arch and chip.arch == arch]
    return bool(family) and all(family)


def is_named_integrated(gpu: Gpu, manifests: Manifests) -> bool:
    """Recognises an integrated GPU by name, where its architecture also has cards (MI300A, MI300X)."""
    chips = (chip for chip in manifests.chip if chip.integrated and gpu.arch and chip.arch == gpu.arch)
    models = {name.rstrip("]").rpartition(" ")[2] for chip in chips for name in chip.devices.values()}
    return not models.isdisjoint(gpu.name.split())


def gpu_from_id(manifests: Manifests, vendor: Vendor, device_id: int) -> Gpu:
    found = find_chip(manifests, vendor, f"{device_id:04x}")
    if not found:
        return Gpu(vendor, f"{VENDOR_NAMES[vendor]} device {device_id:04x}", None)
    chip, name = found
    product = name.partition("[")[2].rstrip("]") or name  # `Navi 31 [Radeon RX 7900 XTX]`
    name = f"{VENDOR_NAMES[vendor]} {product.removeprefix('AMD ')}"
    return Gpu(vendor, name, chip.arch, unified_memory=chip.integrated, legacy=chip.legacy)


def display_devices(snapshot: Snapshot, system: System, manifests: Manifests) -> list[BusDevice]:
    read = _adapters if system.os in ("windows", "wsl") else _pci_devices
    return list(read(snapshot, manifests))


def _pci_devices(snapshot: Snapshot, manifests: Manifests) -> Iterator[BusDevice]:
    files = snapshot.files
    for path in sorted(p for p in files if p.startswith(PCI_DEVICES) and p.endswith("/vendor")):
        folder = path.removesuffix("/vendor")
        vendor = VENDOR_IDS.get(integer(files[path], 16) or 0)
        kind = (integer(files.get(f"{folder}/class"), 16) or 0) >> 16
        device_id = integer(files.get(f"{folder}/device"), 16)
        if vendor is None or device_id is None:
            continue
        # Instinct GPUs call themselves accelerators; so do Intel's NPUs, which are no GPUs.
        if kind == DISPLAY_CLASS or (kind == ACCELERATOR_CLASS and vendor == "amd"):
            module = re.search(r"^DRIVER=(\S+)", files.get(f"{folder}/uevent", ""), re.M)
            yield BusDevice(
                gpu=gpu_from_id(manifests, vendor, device_id),
                device_id=device_id,
                address=folder.rpartition("/")[2],
                module=module[1] if module else None,
                vram_bytes=integer(files.get(f"{folder}/mem_info_vram_total")),
                gtt_bytes=integer(files.get(f"{folder}/mem_info_gtt_total")),
            )


def _adapters(snapshot: Snapshot, manifests: Manifests) -> Iterator[BusDevice]:
    for adapter in snapshot.display_adapters:
        ids = re.match(r"PCI\\VEN_([0-9A-F]{4})&DEV_([0-9A-F]{4})", (adapter.pnp_id or "").upper())
        if not ids or not (vendor := VENDOR_IDS.get(int(ids[1], 16))):
            continue
        known = gpu_from_id(manifests, vendor, int(ids[2], 16))
        # Microsoft's basic driver has a name in each language, and always the version of Windows.
        basic = bool(re.fullmatch(r"10\.0\.\d{5}\.\d+", adapter.driver_version or ""))
        if not adapter.driver_version:  # only the vendor's driver gives a device the vendor's name
            basic = not BRANDS.search(adapter.name or "")
        gpu = Gpu(
            vendor=vendor,
            name=known.name if basic else adapter.name or known.name,
            arch=known.arch,
            memory_bytes=adapter.memory_bytes or None,
            memory_is_floor=(adapter.memory_bytes or 0) in CAPPED_MEMORY,
            unified_memory=known.unified_memory,
            legacy=known.legacy,
            driver=None if basic else adapter.driver_version,
        )
        yield BusDevice(gpu, int(ids[2], 16), driverless=basic)
