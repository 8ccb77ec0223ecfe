"""`plan --for NAME` plans for a healthy machine of that kind."""

import pytest

from tests.support.planning import manifests
from trainready.core.errors import BadInput
from trainready.core.findings import errors_in
from trainready.hardware.detect.presets import preset_machine
from trainready.resolve.request import Request
from trainready.resolve.resolver import resolve


@pytest.mark.parametrize(
    ("name", "os", "processor", "archs", "backend"),
    [
        ("gfx1151-windows", "windows", "x86_64", ["gfx1151"], "rocm"),
        ("GFX1100", "linux", "x86_64", ["gfx1100"], "rocm"),
        ("gfx1201-wsl", "wsl", "x86_64", ["gfx1201"], "rocm"),
        ("sm_90-linux-aarch64", "linux", "aarch64", ["sm_90"], "cuda"),
        ("sm90", "linux", "x86_64", ["sm_90"], "cuda"),
        ("sm_121", "linux", "aarch64", ["sm_121"], "cuda"),
        ("xe2-windows", "windows", "x86_64", ["xe2"], "xpu"),
        ("xe-hpg", "linux", "x86_64", ["xe-hpg"], "xpu"),
        ("Apple-macOS", "macos", "aarch64", ["apple"], "mps"),
        ("cpu", "linux", "x86_64", [], "cpu"),
        ("cpu-windows-arm64", "windows", "aarch64", [], "cpu"),
    ],
)
def test_a_name_gives_a_healthy_machine(name, os, processor, archs, backend):
    machine = preset_machine(name, manifests())
    plan = resolve(machine, Request(), manifests())
    assert (machine.system.os, machine.system.arch) == (os, processor)
    assert ([gpu.arch for gpu in plan.gpus], plan.candidates[0].backend) == (archs, backend)
    assert not errors_in(plan.findings)
    assert not {"driver-too-old", "wsl-runtime-missing"} & {finding.code for finding in plan.findings}


@pytest.mark.parametrize("name", ["", "rtx", "gfx11", "sm_9", "xe9", "cpu-beos", "apple-linux", "sm90-macos"])
def test_any_other_name_is_answered_with_examples(name):
    with pytest.raises(BadInput) as error:
        preset_machine(name, manifests())
    assert "gfx1151-windows" in error.value.hint


@pytest.mark.parametrize(
    ("name", "arch", "platform"),
    [
        ("RX 7900 XTX", "gfx1100", "linux-x86_64"),
        ("7900xtx", "gfx1100", "linux-x86_64"),
        ("AMD Radeon™ RX 9070-XT 16GB on Windows 11", "gfx1201", "windows-x86_64"),
        ("Ryzen AI Max+ 395 windows", "gfx1151", "windows-x86_64"),
        ("ryzen-ai-max-plus-395", "gfx1151", "linux-x86_64"),
        ("AMD RYZEN AI MAX+ PRO 395 w/ Radeon 8060S windows", "gfx1151", "windows-x86_64"),
        ("AMD Radeon(TM) 8060S Graphics", "gfx1151", "linux-x86_64"),
        ("mi300x", "gfx942", "linux-x86_64"),
        ("r9700", "gfx1201", "linux-x86_64"),
        ("rtx4090", "sm_89", "linux-x86_64"),
        ("NVIDIA GeForce RTX 5070 Ti Laptop GPU (Windows)", "sm_120", "windows-x86_64"),
        ("NVIDIA A100-SXM4-80GB", "sm_80", "linux-x86_64"),
        ("NVIDIA H100 80GB HBM3", "sm_90", "linux-x86_64"),
        ("A10G", "sm_86", "linux-x86_64"),
        ("GH200", "sm_90", "linux-aarch64"),
        ("DGX Spark", "sm_121", "linux-aarch64"),
        ("NVIDIA RTX 6000 Ada Generation", "sm_89", "linux-x86_64"),
        ("RTX PRO 6000 Blackwell Max-Q Workstation Edition", "sm_120", "linux-x86_64"),
        ("Quadro RTX 6000", "sm_75", "linux-x86_64"),
        ("Intel(R) Arc(TM) B580 Graphics win11", "xe2", "windows-x86_64"),
        ("a770", "xe-hpg", "linux-x86_64"),
        ("Apple M4 Max", "apple", "macos-aarch64"),
        ("MacBook Pro M3", "apple", "macos-aarch64"),
        ("gfx1151 windows", "gfx1151", "windows-x86_64"),
        ("8xH100", "sm_90", "linux-x86_64"),
        ("2x RTX 3090 windows", "sm_86", "windows-x86_64"),
        ("MI300X x8", "gfx942", "linux-x86_64"),
        ("gpu:a100:2", "sm_80", "linux-x86_64"),
        ("h100:4", "sm_90", "linux-x86_64"),
    ],
)
def test_a_products_name_is_taken_as_people_type_it(name, arch, platform):
    machine = preset_machine(name, manifests())
    assert (machine.gpus[0].arch, machine.system.platform) == (arch, platform)


def test_every_name_in_the_manifests_leads_to_its_own_chip():
    for chip in manifests().chip:
        for name in chip.names:
            (gpu,) = preset_machine(name, manifests()).gpus
            assert (gpu.arch, gpu.unified_memory) == (chip.arch or "apple", chip.integrated), name


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("RX 7900 XXT", ["Radeon RX 7900 XT", "Radeon RX 7900 XTX"]),
        ("RX 7900", ["Radeon RX 7900 XT", "Radeon RX 7900 XTX"]),
        ("Radeon RTX 4090", ["GeForce RTX 4090"]),
        ("Sapphire Pulse RX 7800 XT windows", ["Radeon RX 7800 XT windows"]),
        ("H10 linux arm64", ["H100 linux aarch64"]),
        ("gfx1100 widnows", ["gfx1100 windows"]),
        ("RTX 4090 linx", ["GeForce RTX 4090 linux"]),
        ("sm_90 wls", ["sm_90 wsl"]),
        ("RTX 4900", ["GeForce RTX 4090"]),
        ("Ryzen AI Max 359", ["Ryzen AI Max+ 395"]),
        ("RTX 6000", ["Quadro RTX 6000", "RTX PRO 6000", "RTX 6000 Ada"]),  # three architectures
    ],
)
def test_a_near_miss_is_never_guessed_at_and_gets_suggestions(name, meant):
    with pytest.raises(BadInput) as error:
        preset_machine(name, manifests())
    suggestions = error.value.hint.partition("?")[0]
    assert all(f'"{each}"' in suggestions for each in meant), suggestions
