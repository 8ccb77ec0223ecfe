"""What holds for any machine. The machines come from seeds, and a failure names its seed."""

import random
import re

import pytest
from packaging.requirements import Requirement

from tests.detect import parts
from tests.support.coverage import assert_covered
from tests.support.planning import codes, manifests, plan_of
from trainready.core.versions import numbers
from trainready.resolve import selection

SEEDS = range(400)
VENDOR_IDS = {"amd": "1002", "nvidia": "10de", "intel": "8086"}
DRIVERS = ["418.87", "470.256.02", "535.216.01", "570.124.06", "580.95.05", "610.10"]
MASKS = ["", "-1", "0", "1", "1,0", "0, 2", "0,0", "9", "GPU-ab01", "MIG-1", "all"]
NEWER = [("amd", "7fff", "gfx1310"), ("amd", "74a1", "gfx940"), ("nvidia", "4000", "sm_130")]
VARIABLES = {f"{name}_VISIBLE_DEVICES": MASKS for name in ("CUDA", "HIP", "ROCR")} | {
    "ZE_AFFINITY_MASK": MASKS,
    "HSA_OVERRIDE_GFX_VERSION": ["10.3.0", "11.0.0", "9.0.10", "", "yes"],
}
ODDITIES = [
    parts.ARM,
    parts.DOCKER,
    {"platform": {"libc": "glibc 2.31"}},
    {"devices": {"/dev/kfd": None, "/dev/nvidiactl": "denied"}},
    {"nvml": {"gpus": None, "error": "Unknown Error"}},
    {"commands": {"rocminfo": {"timeout": True}}},
]


def gpu_part(chance, host, slot, driver):
    chips = [
        (chip.vendor, key[:4], chip.arch)
        for chip in manifests().chip
        if re.match("[0-9a-f]{4}", key := next(iter(chip.devices), ""))
    ]
    vendor, device, arch = chance.choice(chips + NEWER)
    gib, working = chance.choice([4, 16, 24, 96]), arch and chance.random() < 0.85
    capability = f"{arch[3:-1]}.{arch[-1]}" if arch else None
    if host is not parts.linux:
        listed = parts.nvml("card", capability, driver, gib, slot) if working and vendor == "nvidia" else {}
        return parts.merged(parts.adapter(VENDOR_IDS[vendor], device, gib=gib), listed)
    if not working:
        return parts.pci(VENDOR_IDS[vendor], device, chance.choice([None, "vfio-pci"]), slot)
    if vendor == "nvidia":
        return parts.geforce(device, capability, driver, gib, slot)
    return parts.radeon(device, arch, gib, slot) if vendor == "amd" else parts.arc(device, slot=slot)


def machine(seed):
    chance = random.Random(seed)
    if chance.random() < 0.04:
        return parts.macos(chance.choice(["12.7", "13.6", "26.1"]), chance.choice(["arm64", "x86_64"]))
    host, driver = chance.choice([parts.linux, parts.linux, parts.wsl, parts.windows]), chance.choice(DRIVERS)
    gpus = [gpu_part(chance, host, slot + 1, driver) for slot in range(chance.choice([0, 1, 1, 1, 2, 2, 4]))]
    oddities = [oddity for oddity in ODDITIES if chance.random() < 0.08]
    if host is not parts.windows and chance.random() < 0.04:
        oddities.append({"platform": {"libc": chance.choice(["musl 1.2.5", "glibc 2.17"])}})
    env = {name: chance.choice(values) for name, values in VARIABLES.items() if chance.random() < 0.12}
    return host(*gpus, *oddities, env=env)


@pytest.fixture(scope="module")
def plans():
    return {seed: plan_of(machine(seed)) for seed in SEEDS}


def all_candidates(plans):
    return [(seed, plan, candidate) for seed, plan in plans.items() for candidate in plan.candidates]


def required(candidate):
    return {each.name: each.specifier for each in map(Requirement, set(candidate.requirements))}


@pytest.mark.slow
def test_the_machines_reach_every_backend_and_a_refusal(plans):
    backends = {plan.document()["backend"] for plan in plans.values()}
    assert backends == {"rocm", "cuda", "xpu", "mps", "cpu", None}


def test_there_is_a_plan_or_a_reasoned_refusal(plans):
    for seed, plan in plans.items():
        assert plan.candidates or codes(plan) == {"platform-unsupported": "error"}, seed
        texts = [plan.reason, *(each.reason for each in plan.rejected)]
        texts += [text for finding in plan.findings for text in (finding.message, finding.fix)]
        assert all(text and "None" not in text for text in texts), seed


def test_every_candidate_holds_code_for_every_selected_gpu(plans):
    for _, plan, candidate in all_candidates(plans):
        assert_covered(candidate.document(), [gpu.arch for gpu in plan.gpus], plan.machine.system.os)


def test_nobody_gets_the_cpu_without_being_told_why(plans):
    for seed, plan in plans.items():
        if plan.candidates and not plan.gpus:
            named = any(gpu.arch for gpu in plan.machine.gpus)
            assert set(codes(plan)) & ({"gpu-unsupported"} if named else {"gpu-unsupported", "no-gpu"}), seed


def test_all_candidates_have_the_backend_of_the_selected_gpus(plans):
    backends = {"amd": "rocm", "nvidia": "cuda", "intel": "xpu", "apple": "mps"}
    for seed, plan, candidate in all_candidates(plans):
        assert {candidate.backend} == ({backends[gpu.vendor] for gpu in plan.gpus} or {"cpu"}), seed


def test_a_selected_gpu_that_cannot_be_reached_is_an_error(plans):
    for seed, plan in plans.items():
        if any(gpu.fault or gpu.hidden_by for gpu in plan.gpus):
            assert plan.findings[0].severity == "error", seed


def test_triton_comes_from_one_distribution_and_the_right_one(plans):
    for seed, plan, candidate in all_candidates(plans):
        windows = plan.machine.system.os == "windows"
        added = {name: versions for name, versions in required(candidate).items() if "triton" in name}
        brought = candidate.backend == "xpu" or (candidate.backend == "rocm" and not windows)
        if not candidate.triton:
            assert not added and "triton" in candidate.disabled, seed
        elif brought:
            assert not added and any("triton" in name for name in candidate.own_packages), seed
        else:
            assert list(added) == ["triton-windows" if windows else "triton"], seed
            assert all(f"{candidate.triton}.0.post1" in versions for versions in added.values()), seed
        if any((gpu.arch or "").startswith("gfx10") for gpu in plan.gpus):
            assert numbers(candidate.triton or "") <= (3, 8), seed


def has_library(candidate, arch):
    """As read from the wheels of bitsandbytes, apart from the manifests."""
    runtime = numbers(candidate.runtime or "")
    if candidate.backend == "cuda":
        return int(arch[3:]) >= 60 and arch not in ("sm_62", "sm_72", "sm_87")
    if candidate.backend != "rocm":
        return True
    if posed := candidate.env.get("HSA_OVERRIDE_GFX_VERSION"):
        arch = "gfx{}{:x}{:x}".format(*numbers(posed))
    since = {
        "gfx(90[8a]|942|1030|11[05][0-3]|120[01])": (6, 4),
        "gfx950": (7, 0),
        "gfx(10[13].|1250)": (7, 14),
    }
    return any(re.fullmatch(pattern, arch) and runtime >= floor for pattern, floor in since.items())


@pytest.mark.slow
def test_bitsandbytes_is_planned_only_where_it_has_a_library(plans):
    for seed, plan, candidate in all_candidates(plans):
        if "bitsandbytes" in required(candidate):
            assert all(has_library(candidate, gpu.arch) for gpu in plan.gpus if gpu.arch), seed
        else:
            assert "four_bit" in candidate.disabled or candidate.source_builds, seed


def test_builds_are_ranked_once_for_many_identical_gpus(monkeypatch):
    calls, rank_builds = [], selection.rank_builds
    monkeypatch.setattr(selection, "rank_builds", lambda *given: calls.append(1) or rank_builds(*given))
    counts = []
    for count in (1, 64):
        plan = plan_of(parts.linux(*(parts.radeon("74a1", "gfx942", slot=n + 1) for n in range(count))))
        assert len(plan.gpus) == count
        counts.append(len(calls))
        calls.clear()
    assert counts[0] == counts[1] > 0
