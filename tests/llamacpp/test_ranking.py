"""How llama.cpp's builds are ranked, and which listed device is the planned GPU."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.support.cli import MACHINES, machine_file
from trainready.hardware.detect import detect
from trainready.hardware.detect.presets import preset_machine
from trainready.hardware.machine import Gpu
from trainready.hardware.manifests import load_manifests
from trainready.hardware.snapshot import read_snapshot
from trainready.llamacpp import devices
from trainready.packages.sources.releases import DOWNLOADS
from trainready.resolve.llamacpp import rank_llama_builds
from trainready.resolve.request import Request
from trainready.resolve.resolver import resolve

MANIFESTS = load_manifests()
GIB = 2**30


def ranking_for(preset, wanted="auto", *, libc=None, **changes):
    machine = replace(preset_machine(preset, MANIFESTS), **changes)
    if libc:
        machine = replace(machine, system=replace(machine.system, libc=f"glibc {libc}"))
    plan = resolve(machine, Request(), MANIFESTS)
    return rank_llama_builds(machine, plan.gpus, plan.candidates[0], wanted, MANIFESTS)


def ids(steps):
    return " ".join(
        each.id + {"own": "", "environment": "*", "system": "+"}[each.libraries] for each in steps.candidates
    )


@pytest.mark.parametrize(
    ("preset", "expected"),
    [
        (
            "gfx1100-linux",
            "linux-rocm* linux-vulkan path source-rocm source-vulkan linux-cpu path source-cpu",
        ),
        ("gfx1100-wsl", "linux-rocm* path source-rocm linux-cpu path source-cpu"),
        ("gfx906-linux", "linux-vulkan path source-rocm source-vulkan linux-cpu path source-cpu"),
        ("gfx1151-windows", "windows-rocm* windows-vulkan path source-vulkan windows-cpu path source-cpu"),
        ("sm_89-windows", "windows-cuda13* windows-cuda13 windows-cuda12 windows-vulkan path source-cuda"),
        ("sm_61-linux", "linux-cuda12* linux-cuda12 linux-vulkan path source-cuda"),
        ("xe2-linux", "linux-sycl* linux-vulkan path source-sycl"),
        ("apple", "macos-metal path source-metal macos-metal path source-cpu"),
        ("cpu-linux", "linux-cpu path source-cpu"),
    ],
)
def test_the_order_of_the_candidates(preset, expected):
    assert ids(ranking_for(preset)).startswith(expected)


def test_an_old_glibc_rules_out_the_prebuilts_above_it():
    steps = ranking_for("sm_89-linux", libc="2.35")
    assert ids(steps).startswith("linux-vulkan path source-cuda")
    assert steps.rejected["linux-cuda12"] == "it needs glibc 2.38, and this is 2.35"
    assert ids(ranking_for("cpu-linux", libc="2.31")) == "path source-cpu"


def test_ptx_needs_a_driver_as_new_as_the_toolkit_and_machine_code_does_not():
    assert "linux-cuda13" not in ranking_for("sm_89-linux", cuda_version="13.0").rejected
    hopper = ranking_for("sm_90-linux", cuda_version="13.0")
    assert hopper.rejected == {"linux-cuda13": "on this GPU it needs a driver for CUDA 13.4, not 13.0"}
    assert hopper.candidates[0].id == "linux-cuda12"


def test_borrowed_libraries_save_the_runtime_archive():
    borrowing, whole = ranking_for("sm_89-linux").candidates[:2]
    assert whole.downloads[:1] == borrowing.downloads
    assert "cudart-llama-b11669" in whole.downloads[1].url
    assert ids(ranking_for("gfx1100-linux", rocm_version="7.2.1")).startswith("linux-rocm* linux-rocm+ ")


def test_a_source_build_fetches_no_web_page_of_its_own():
    assert "-DLLAMA_USE_PREBUILT_UI=OFF" in ranking_for("cpu", "source").candidates[0].flags


@pytest.mark.parametrize(
    ("preset", "flag"),
    [("gfx942-linux", "-DGPU_TARGETS=gfx942"), ("sm_120-linux", "-DCMAKE_CUDA_ARCHITECTURES=120")],
)
def test_a_source_build_is_for_these_gpus(preset, flag):
    assert flag in ranking_for(preset, "source").candidates[0].flags


@pytest.mark.slow
def test_every_recorded_machine_has_checkable_candidates_that_end_on_the_cpu():
    seen = 0
    for path in MACHINES.glob("*/*.json"):
        plan = resolve(detect(read_snapshot(path), MANIFESTS), Request(), MANIFESTS)
        if plan.candidates:
            candidates = rank_llama_builds(
                plan.machine, plan.gpus, plan.candidates[0], "auto", MANIFESTS
            ).candidates
            on_cpu = [each.backend == "cpu" for each in candidates]
            assert on_cpu == sorted(on_cpu) and on_cpu[-1] and on_cpu[0] != bool(plan.gpus), path
            downloads = [download for each in candidates for download in each.downloads]
            assert all(each.url.startswith("https://github.com/") for each in downloads), path
            assert all(each.sha256 or re.match(DOWNLOADS, each.url) for each in downloads), path
            seen += 1
    assert seen > 60


@pytest.mark.slow
def test_the_plan_shows_it_and_the_flags_change_it(user):
    machine = ["--offline", "--machine", machine_file("r9700-two-linux-igpu-last")]
    assert user.json("plan", *machine)["llama_cpp"]["candidates"][0]["backend"] == "rocm"
    assert (
        user.json("plan", *machine, "--llama-cpp", "Vulkan")["llama_cpp"]["candidates"][0]["backend"]
        == "vulkan"
    )
    assert user.json("plan", *machine, "--without", "llama.cpp")["llama_cpp"]["candidates"] == []
    assert (
        "does not lead to a llama-server"
        in user.run("plan", *machine, "--llama-cpp", "nowhere", status=2).stderr
    )


CARD = Gpu("amd", "AMD Radeon RX 9070 XT", "gfx1201", 16 * GIB)
IGPU = Gpu("amd", "AMD Radeon Graphics", "gfx1036", 31 * GIB, unified_memory=True)
LISTING = """Available devices:
  Vulkan0: AMD Ryzen 9 7950X 16-Core Processor (RADV RAPHAEL_MENDOCINO) (21000 MiB, 20000 MiB free)
  Vulkan1: NVIDIA GeForce GTX 1060 6GB (6144 MiB, 6000 MiB free)\r
  Vulkan2: AMD Radeon Graphics (RADV GFX1201) (16304 MiB, 15000 MiB free)
  BLAS: OpenBLAS (0 MiB, 0 MiB free)
"""


def test_the_planned_card_is_told_from_an_igpu_and_from_another_vendors():
    listed = devices.parse(LISTING)
    assert [device.id for device in listed] == ["Vulkan0", "Vulkan1", "Vulkan2"]
    assert [device.id for device in devices.planned(listed, [CARD], [IGPU])] == ["Vulkan2"]
    assert devices.planned(listed[:2], [CARD], [IGPU]) == ()
    assert [device.id for device in devices.planned(listed[::-1], [IGPU], [CARD])] == ["Vulkan0"]


def test_a_card_that_two_back_ends_list_is_used_once():
    listed = devices.parse(LISTING + "  ROCm0: AMD Radeon RX 9070 XT (16304 MiB, 15000 MiB free)\n")
    assert [device.id for device in devices.planned(listed, [CARD], [IGPU])] == ["ROCm0"]


@pytest.mark.slow
@given(st.text(), st.text(st.characters(exclude_categories=["Cc", "Cs"])), st.integers(1, 10**6))
def test_a_device_is_found_whatever_its_name_and_the_chatter_before_it(chatter, name, size):
    device = devices.parse(f"{chatter}\n  CUDA0: {name} ({size} MiB, 1 MiB free)\n")[-1]
    assert (device.id, device.name, device.memory_bytes) == ("CUDA0", name, size * 2**20)
