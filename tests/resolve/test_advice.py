"""What a plan or a refusal says is the reason, and the way out."""

import pytest

from tests.detect.parts import ARM, DOCKER, adapter, geforce, jetson, linux, nvml, radeon, windows, wsl
from tests.support.planning import codes, plan_of
from trainready.cli.render.plans import plan_rows

DECK = linux(radeon("163f", "gfx1033"))


def finding(plan, code):
    return next(each for each in plan.findings if each.code == code)


@pytest.mark.parametrize(
    ("release", "old"),
    [
        ("6.17.0-19-generic", False),
        ("6.14.0-1018-oem", False),
        ("6.17.0-18-generic", True),
        ("6.17.0-1005-oem", True),
        ("6.14.0-1020-azure", True),
    ],
)
def test_a_backport_counts_only_in_its_own_flavour(release, old):
    plan = plan_of(linux(radeon("1586", "gfx1151", 30), platform={"release": release}))
    assert ("driver-too-old" in codes(plan)) is old


def test_a_fall_to_the_cpu_keeps_the_rejected_gpu_builds():
    assert "ROCm computes wrong gradients on gfx1033" in {each.reason for each in plan_of(DECK).rejected}


@pytest.mark.parametrize(
    ("snapshot", "asked", "reason"),
    [
        (DECK, {"gpus": ("0",)}, "wrong gradients"),
        (DECK, {"backend": "rocm"}, "wrong gradients"),
        (linux(geforce("2684", "8.9", "535.216.01")), {"torch": "2.16"}, "needs driver 580"),
        (linux(radeon("73ff", "gfx1032")), {"torch": "2.15"}, "Triton 3.9"),
        (
            linux(geforce("2330", "9.0")),
            {"torch": "2.7.1+cu118", "extras": ("flash-attn",), "name": "mine"},
            "CUDA 12",
        ),
    ],
)
def test_a_refusal_gives_the_reason(snapshot, asked, reason):
    plan = plan_of(snapshot, **asked)
    assert not plan.candidates
    assert reason in plan.reason


def test_a_triton_that_stays_unused_is_not_promised():
    rows = dict(plan_rows(plan_of(linux(geforce("1b38", "6.1", "580.95.05")))))
    assert ("Triton" in rows["With"], "Triton" in rows["Without"]) == (False, True)


@pytest.mark.parametrize(
    ("card", "shared", "code", "command"),
    [
        (
            radeon("743f", "gfx1034", 4, 2),
            ("1586", "gfx1151"),
            "integrated-gpu-skipped",
            "trainready install --gpu 0",
        ),
        (
            geforce("1d01", "6.1", gib=2, slot=2),
            ("1586", "gfx1151"),
            "mixed-vendors",
            "trainready install --gpu 0",
        ),
        (radeon("7480", "gfx1102", 8, 2), ("164e", "gfx1036"), "integrated-gpu-skipped", None),
    ],
)
def test_a_far_larger_integrated_gpu_is_offered_unless_it_is_a_token_one(card, shared, code, command):
    plan = plan_of(linux(radeon(*shared, 96), card))
    assert plan.selected == (1,)
    assert finding(plan, code).document()["command"] == command


@pytest.mark.parametrize(
    "snapshot",
    [linux(jetson(36, "4.3", "", "2.35")), linux(ARM, DOCKER, nvml("Orin", "8.7", "540.4.0", None))],
)
def test_a_jetson_is_told_which_jetpack_to_flash(snapshot):
    assert "flash JetPack 7.2 or newer" in finding(plan_of(snapshot), "driver-too-old").advice


def test_an_unknown_radeon_on_windows_has_no_instinct_targets():
    targets = plan_of(windows(adapter("1002", "7fff"))).candidates[0].targets
    assert {target[:4] for target in targets} == {"gfx1"}


def test_a_driver_older_than_wsl_needs_is_a_warning():
    assert (
        codes(plan_of(wsl(adapter("1002", "747e", driver="31.0.24027.1012"))))["driver-too-old"] == "warning"
    )


@pytest.mark.parametrize(("gib", "backend", "severity"), [(4, "rocm", "error"), (24, "cuda", "warning")])
def test_a_card_that_lacks_only_a_group_beats_a_far_smaller_one(gib, backend, severity):
    cards = radeon("744c", "gfx1100", 24), geforce("2204", "8.6", gib=gib, slot=2)
    plan = plan_of(linux(*cards, devices={"/dev/kfd": "denied"}))
    assert (plan.candidates[0].backend, codes(plan)["device-permission"]) == (backend, severity)


def test_a_card_of_unknown_size_that_lacks_only_a_group_beats_one_with_fewer_features():
    cards = radeon("744c", "gfx1100", 0), geforce("1c82", "6.1", gib=4, slot=2)
    plan = plan_of(linux(*cards, devices={"/dev/kfd": "denied"}))
    assert (plan.candidates[0].backend, codes(plan)["device-permission"]) == ("rocm", "error")
