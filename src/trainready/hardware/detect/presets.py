"""Builds a healthy `Machine` from a name such as `gfx1151-windows` or `RTX 4090`, for `--for`."""

from __future__ import annotations

import difflib
import re

from trainready.core.errors import BadInput
from trainready.hardware.detect.bus import VENDOR_NAMES, is_integrated
from trainready.hardware.detect.products import Product, find_product, similar_names, words_of
from trainready.hardware.machine import Gpu, Machine, System, Vendor
from trainready.hardware.manifests import Manifests
from trainready.hardware.snapshot import Cpu

SYSTEM_NAMES = {"linux": "Linux", "wsl": "Linux", "windows": "Windows", "macos": "macOS"}
SYSTEM_WORDS = {
    "wsl": r"(windows )?wsl ?2?",
    "linux": r"linux|ubuntu|debian|fedora",
    "windows": r"win(dows)?( ?1[01])?",
    "macos": r"mac ?os",
}
PROCESSOR_WORDS = {"x86_64": r"x86 64|amd64|x64", "aarch64": r"aarch64|arm64"}
# A number of GPUs, as in `8xH100` and Slurm's `gpu:a100:4`. It does not change the build.
COUNT = r"^(gres/)?gpu:|^\d{1,2} ?[x\u00d7] ?|:\d{1,2}$| [x\u00d7]\d{1,2}\b"
MAX_LENGTH = 120
HINT = (
    'name a GPU or an architecture, then if need be a system and a processor: "RX 7900 XTX", '
    '"RTX 4090 wsl", "M4 Max", gfx1151-windows, sm_90-linux-aarch64, xe2-windows, cpu-windows'
)


def preset_machine(name: str, manifests: Manifests, like: System | None = None) -> Machine:
    """Returns the machine that a name describes. It has no driver or system version, so no minimum fails.

    If the name gives no system or processor, those of `like` are used, or else Linux on x86-64.
    """
    if len(name) > MAX_LENGTH:
        raise BadInput(f"`--for` takes a name of up to {MAX_LENGTH} characters", hint=HINT)
    # Taken out first, since they may follow a Ryzen's graphics, which `words_of` cuts off.
    os, rest = _take(SYSTEM_WORDS, re.sub(r"[\s_,-]+", " ", name.casefold()))
    processor, rest = _take(PROCESSOR_WORDS, rest)
    kind = words_of(re.sub(COUNT, "", rest.strip()))
    gpu = _of_architecture(kind.replace(" ", ""), manifests)
    if gpu is None and kind != "cpu":
        product = find_product(kind, manifests)
        if product is None:
            raise _unknown(name, kind, [each for each in (os, processor) if each], manifests)
        gpu, processor = _of_product(product), processor or product.chip.processor
    is_apple = gpu is not None and gpu.vendor == "apple"
    default_os, default_processor = (like.os, like.arch) if like else ("linux", "x86_64")
    os = os or ("macos" if is_apple else default_os)
    if gpu and is_apple != (os == "macos"):
        raise BadInput(f"`--for {name}`: macOS trains on Apple's GPUs, and only macOS does", hint=HINT)
    # NVIDIA's integrated GPUs all sit beside Arm cores.
    arm = os == "macos" or (gpu is not None and gpu.vendor == "nvidia" and gpu.unified_memory)
    processor = processor or ("aarch64" if arm else default_processor)
    socs = (soc for chip in manifests.chip if gpu and chip.arch == gpu.arch for soc in chip.devices)
    jetson = any(soc.startswith("tegra") for soc in socs)
    system = System(os, processor, SYSTEM_NAMES.get(os, os), release="", jetson=jetson)
    return Machine(system, Cpu(), None, (gpu,) if gpu else (), env={}, wsl_bridge=os == "wsl")


def _take(choices: dict[str, str], text: str) -> tuple[str | None, str]:
    """Returns the first choice whose pattern occurs in the text, and the text without that match."""
    for choice, words in choices.items():
        rest, count = re.subn(rf"\b(on )?({words})\b", "", text, count=1)
        if count:
            return choice, rest
    return None, text


def _unknown(name: str, kind: str, suffixes: list[str], manifests: Manifests) -> BadInput:
    """Builds the error for an unknown name. Its suggestions keep the system and processor that were typed."""
    before, _, last = kind.rpartition(" ")
    if misspelled := difflib.get_close_matches(last, [*SYSTEM_NAMES, "ubuntu"], n=1, cutoff=0.65):
        kind, suffixes = before, [*misspelled, *suffixes]
    if kind == "cpu" or _of_architecture(kind.replace(" ", ""), manifests):
        names = [kind.replace("sm ", "sm_")]
    elif product := find_product(kind, manifests):
        names = [product.name]
    else:
        names = similar_names(kind, manifests)
    similar = " or ".join(f'"{" ".join([each, *suffixes])}"' for each in names)
    hint = f"did you mean {similar}? Otherwise {HINT}" if similar else HINT
    return BadInput(f"`--for {name}` matches no single GPU or architecture that trainready knows", hint=hint)


def _of_product(product: Product) -> Gpu:
    chip = product.chip
    arch = "apple" if chip.vendor == "apple" else chip.arch
    return Gpu(chip.vendor, product.name, arch, unified_memory=chip.integrated, legacy=chip.legacy)


def _of_architecture(text: str, manifests: Manifests) -> Gpu | None:
    vendor: Vendor
    intel = {
        chip.arch.replace("-", ""): chip.arch
        for chip in manifests.chip
        if chip.vendor == "intel" and chip.arch
    }
    if text == "apple":
        return Gpu("apple", "Apple silicon", text, unified_memory=True)
    if capability := re.fullmatch(r"sm([1-9]\d{1,2})", text, re.ASCII):
        vendor, arch = "nvidia", f"sm_{capability[1]}"
    elif re.fullmatch(r"gfx[1-9]\d?[0-9a-f]{2}", text, re.ASCII):
        vendor, arch = "amd", text
    elif text in intel:
        vendor, arch = "intel", intel[text]
    else:
        return None
    return Gpu(vendor, f"{VENDOR_NAMES[vendor]} GPU", arch, unified_memory=is_integrated(arch, manifests))
