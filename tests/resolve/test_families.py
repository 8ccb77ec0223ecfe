"""What each family of machines gets, in variants too small for a case of their own."""

import pytest

from tests.detect.parts import (
    ARM,
    DOCKER,
    adapter,
    arc,
    geforce,
    jetson,
    linux,
    macos,
    nvml,
    pci,
    radeon,
    rocminfo,
    system,
    windows,
    wsl,
)
from tests.support.planning import codes, plan_of
from trainready.core.errors import BadInput

OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"
EMULATED = {"cpu": {"translated": True}}
SMI = {"amdsmi": {"gpus": [{"name": "Instinct", "gfx": "gfx942:sramecc+:xnack-"}]}}
MIXED = linux(
    radeon("744c", "gfx1100", 24), geforce("2684", "8.9", slot=2), radeon("164e", "gfx1036", slot=3)
)
LIMITED, OLD, UNKNOWN, UNSUPPORTED = "gpu-limited", "driver-too-old", "gpu-unknown", "gpu-unsupported"

# The snapshot, the selected architectures, how the build's label starts, and every finding.
FAMILIES = {
    "GH200": (linux(ARM, geforce("2342", "9.0", "550.90.07")), ["sm_90"], "cu126", {OLD}),
    "P40": (linux(geforce("1b38", "6.1", "580.95.05")), ["sm_61"], "cu126", {LIMITED}),
    "Maxwell": (linux(geforce("13c2", "5.2", "580.95.05")), ["sm_52"], "cu126", {LIMITED}),
    "K80": (linux(geforce("102d", "3.7", "470.256.02")), ["sm_37"], "cu118", {LIMITED}),
    "next NVIDIA": (linux(geforce("4000", "13.0")), ["sm_130"], "cu13", {UNKNOWN}),
    "WSL container": (wsl(DOCKER, nvml("card", "8.9", "595.71")), ["sm_89"], "cu13", set()),
    "two on Windows": (
        windows(nvml("A100", "8.0", "595.71"), nvml("A100", "8.0", "595.71", slot=2)),
        ["sm_80", "sm_80"],
        "cu13",
        {"multi-gpu-limited"},
    ),
    "NVIDIA on Windows on Arm": (
        windows(EMULATED, nvml("N1X", "12.1", "615.10", None)),
        ["sm_121"],
        "cu135",
        {LIMITED, "translated-process"},
    ),
    "Orin, JetPack 7": (
        linux(jetson(39, "2.0", "Cortex-A78AE", "2.39")),
        ["sm_87"],
        "cu132",
        {"source-build"},
    ),
    "Xavier": (linux(jetson(35, "4.1", "Carmel", "2.31")), [], "cpu", {UNSUPPORTED}),
    "some old Jetson": (linux(jetson(35, "4.1", "ARMv8", "2.31")), [], "cpu", {UNSUPPORTED}),
    "Renoir": (linux(radeon("1636", "gfx90c")), [], "cpu", {UNSUPPORTED}),
    "Raphael": (linux(radeon("164e", "gfx1036", 24)), ["gfx1036"], "rocm10", {LIMITED}),
    "MI100": (linux(radeon("738c", "gfx908")), ["gfx908"], "rocm10", set()),
    "MI300 sample": (linux(radeon("74a1", "gfx941")), ["gfx941"], "rocm10", {"gfx-override-needed"}),
    "MI300 virtual function": (linux(radeon("74b6", "gfx942")), ["gfx942"], "rocm10", set()),
    "Radeon VII on Windows": (windows(adapter("1002", "66af")), [], "cpu", {UNSUPPORTED}),
    "Radeon on Arm": (linux(ARM, radeon("744c", "gfx1100")), [], "cpu", {UNSUPPORTED}),
    "next AMD": (linux(radeon("7fff", "gfx1310")), ["gfx1310"], "rocm10", {UNKNOWN, LIMITED}),
    "unknown id": (windows(adapter("1002", "7fff")), [None], "rocm10", {UNKNOWN}),
    "AMD SMI alone": (linux(SMI), ["gfx942"], "rocm10", set()),
    "posing to rocminfo": (
        linux(rocminfo(("1586", "gfx1100")), env={OVERRIDE: "11.0.0"}),
        ["gfx1151"],
        "rocm10",
        {"gfx-override-harmful"},
    ),
    "Max": (linux(arc("0bd5", "i915")), ["xe-hpc"], "xpu", set()),
    "Arc beside NVIDIA": (
        windows(adapter("8086", "56a0"), nvml("card", "8.6", "595.71", 12)),
        ["sm_86"],
        "cu13",
        {"mixed-vendors"},
    ),
    "Iris Xe": (linux(pci("8086", "9a49", "i915")), [], "cpu", {"no-gpu"}),
    "only a platform": (system("Linux", "x86_64", ""), [], "cpu", {"no-gpu"}),
}


def candidate(plan, version):
    return next(each for each in plan.candidates if each.version == version)


@pytest.mark.parametrize(("snapshot", "archs", "label", "findings"), FAMILIES.values(), ids=FAMILIES)
def test_family(snapshot, archs, label, findings):
    plan = plan_of(snapshot)
    assert [gpu.arch for gpu in plan.gpus] == archs
    assert plan.candidates[0].label.startswith(label)
    assert set(codes(plan)) == findings


def test_a_driver_without_a_version_goes_by_its_cuda():
    plan = plan_of(linux(ARM, DOCKER, nvml("Orin", "8.7", "N/A", None), {"nvml": {"cuda": "12.6"}}))
    assert {each.build for each in plan.candidates} == {"jetpack6"}


def test_a_gpu_without_any_build_is_not_blamed_on_its_system():
    (finding,) = plan_of(linux(jetson(35, "4.1", "Carmel", "2.31"))).findings
    assert "no torch for linux on aarch64 has code for it" in finding.message


def test_a_jetson_without_nvml_goes_by_its_release():
    plan = plan_of(linux(jetson(36, "4.3", "", "2.35")))
    assert {each.build for each in plan.candidates} == {"jetpack6"}
    assert "it needs Jetson Linux 38, and this machine has 36.4.3" in {each.reason for each in plan.rejected}


@pytest.mark.parametrize(
    ("snapshot", "platform"), [(windows(EMULATED), "windows-aarch64"), (linux(EMULATED), "linux-x86_64")]
)
def test_emulation_gets_arm_wheels_only_where_they_run(snapshot, platform):
    plan = plan_of(snapshot)
    assert plan.machine.system.platform == platform
    assert "translated-process" in codes(plan)


@pytest.mark.parametrize(
    ("snapshot", "cause"),
    [
        (linux(geforce("20b0", "8.0"), platform={"libc": "glibc 2.17"}), "glibc 2.28"),
        (linux(platform={"machine": "armv7l"}), "armv7l"),
        (windows(platform={"machine": "x86"}), "x86"),
        (system("FreeBSD", "amd64", "14.2-RELEASE"), "freebsd"),
        (macos("12.7"), "macOS 13"),
    ],
)
def test_a_system_without_torch_is_refused_with_the_cause(snapshot, cause):
    plan = plan_of(snapshot)
    assert (plan.candidates, codes(plan)) == ((), {"platform-unsupported": "error"})
    assert cause in plan.reason


@pytest.mark.parametrize(
    ("device", "arch", "value", "findings"),
    [
        ("73bf", "gfx1030", "10.3.0", set()),
        ("73df", "gfx1031", "10.3.0", {"gfx-override-harmful"}),
        ("73bf", "gfx1030", "gfx1030", {"gfx-override-harmful"}),
        ("1506", "gfx1037", "10.3.0", {"gfx-override-needed"}),
        ("1506", "gfx1037", "11.0.0", {"gfx-override-needed", "gfx-override-harmful"}),
    ],
)
def test_an_override_is_judged_against_the_build(device, arch, value, findings):
    plan = plan_of(linux(radeon(device, arch, 24), env={OVERRIDE: value}))
    assert set(codes(plan)) == findings | {LIMITED}
    assert (OVERRIDE in plan.candidates[0].unset_env) == ("gfx-override-harmful" in findings)


def test_the_override_is_set_only_on_the_builds_that_need_it():
    plan = plan_of(linux(radeon("73df", "gfx1031")))
    assert OVERRIDE not in plan.candidates[0].env
    assert candidate(plan, "2.14.1+rocm7.2").env[OVERRIDE] == "10.3.0"


@pytest.mark.parametrize(
    ("snapshot", "version", "reason"),
    [
        (linux(radeon("1586", "gfx1151")), "2.14.1+rocm7.2", "grouped matmuls"),
        (linux(radeon("66af", "gfx906")), "2.9.1+rocm6.4", "no BLAS kernels"),
        (linux(radeon("73bf", "gfx1030")), "2.15.0+rocm10.2.0", "Triton 3.9"),
        (wsl(adapter("1002", "744c")), "2.14.1+rocm7.2", "under WSL"),
    ],
)
def test_a_known_bad_build_is_rejected_with_its_reason(snapshot, version, reason):
    assert reason in next(each.reason for each in plan_of(snapshot).rejected if each.torch_version == version)


@pytest.mark.parametrize(
    ("device", "version"), [("7550", "2.12.0+rocm7.14.0"), ("1586", "2.11.0+rocm7.14.0")]
)
def test_broken_attention_is_off_on_that_build_and_system_alone(device, version):
    plan = plan_of(windows(adapter("1002", device)))
    assert [each.version for each in plan.candidates if "fused_attention" in each.disabled] == [version]
    assert not candidate(plan_of(wsl(adapter("1002", device))), version).disabled


def test_the_workarounds_are_in_the_candidate():
    rdna1, rdna3 = plan_of(linux(radeon("731f", "gfx1010"))), plan_of(linux(radeon("744c", "gfx1100")))
    assert rdna1.candidates[0].env["AMDGCN_USE_BUFFER_OPS"] == "0"
    assert "bf16" in rdna1.candidates[0].disabled
    assert rdna3.candidates[0].env == {
        "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL": "1",
        "TORCH_BLAS_PREFER_HIPBLASLT": "0",
        "DISABLE_ADDMM_CUDA_LT": "1",
    }
    assert "amd-torch-device-gfx11==2.12.0+rocm7.14.0" in candidate(rdna3, "2.12.0+rocm7.14.0").requirements
    assert plan_of(linux(radeon("74a1", "gfx942"))).candidates[0].env == {}


@pytest.mark.parametrize(
    ("asked", "archs"),
    [
        ({}, ["gfx1100"]),
        ({"backend": "cuda"}, ["sm_89"]),
        ({"backend": "cpu"}, []),
        ({"gpus": ("gfx1036",)}, ["gfx1036"]),
        ({"gpus": ("0", "1")}, ["gfx1100", "gfx1036"]),
    ],
)
def test_a_request_chooses_the_gpus_and_only_their_device_packages(asked, archs):
    plan = plan_of(MIXED, **asked)
    assert [gpu.arch for gpu in plan.gpus] == archs
    assert set(plan.candidates[0].devices) == {arch for arch in archs if arch.startswith("gfx")}


def test_a_torch_is_asked_for_by_the_start_of_its_version():
    assert {each.torch for each in plan_of(MIXED, torch="2.14").candidates} == {"2.14.0", "2.14.1"}
    assert [each.version for each in plan_of(MIXED, torch="2.13+rocm7.2").candidates] == ["2.13.0+rocm7.2"]


@pytest.mark.parametrize("asked", [{"torch": "2.1"}, {"torch": "2.14+cu130"}, {"backend": "xpu"}])
def test_a_request_that_nothing_meets_is_refused(asked):
    plan = plan_of(MIXED, **asked)
    assert (plan.candidates, codes(plan)) == ((), {"request-unmet": "error"})


@pytest.mark.parametrize(
    "asked", [{"gpus": ("9",)}, {"gpus": ("0", "2")}, {"gpus": ("0",), "backend": "cuda"}]
)
def test_gpus_that_are_absent_or_of_two_vendors_are_bad_input(asked):
    with pytest.raises(BadInput, match="--gpu"):
        plan_of(MIXED, **asked)


@pytest.mark.parametrize(("torch", "interprets"), [("2.9", False), ("2.11", False), ("2.12", True)])
def test_a_cpu_build_checks_the_kernels_only_where_the_interpreter_works(torch, interprets):
    best = plan_of(linux(), torch=torch).candidates[0]
    assert ("triton" not in best.disabled) == interprets
