"""Profiles beside a ROCm torch, with real uv and made-up indexes."""

import pytest

from tests.lock.conftest import world  # noqa: F401
from tests.profiles.parts import overlay, row
from tests.support import amd_index, indexes
from tests.support.indexes import Package
from trainready.env.build.profile_locking import lock_with_profiles
from trainready.hardware.detect.presets import preset_machine
from trainready.hardware.manifests import load_manifests
from trainready.resolve.request import Request
from trainready.resolve.resolver import resolve


@pytest.fixture
def locked(world):  # noqa: F811
    def lock(rows, default, vendor=lambda candidate: []):
        known = load_manifests(overlay(world.user, *(each | {"backends": ["rocm"]} for each in rows)))
        request = Request(extras=tuple(each["name"] for each in rows))
        world.planned = resolve(preset_machine("gfx1100", known), request, known)
        best = world.planned.candidates[0]
        packages = amd_index.packages(best, ["gfx1100"])
        for package in packages:
            package.sdist, package.padding = False, 0
        world.stock(best, packages)
        indexes.publish(indexes.index_of(world.mirror, best), vendor(best))
        indexes.publish(world.default, default, hashes=True, metadata=True)
        _, found, apart = lock_with_profiles(best, world.lock)
        assert found.versions["torch"] == best.version
        return found.versions, apart

    return lock


@pytest.mark.slow
def test_a_profiles_needs_come_from_their_makers_even_a_patch_behind(world, locked):  # noqa: F811
    indexes.publish(
        world.mirror / "makers.test", [Package("video", "1.0", ["torchvision", "triton", "kern"])]
    )
    versions, apart = locked(
        [row("video", index="https://makers.test", own_packages=["video"], leave_out=["kern"])],
        [Package("video", "9.0"), Package("torchvision", "0.29.2"), Package("kern", "1.0")],
        lambda best: [
            Package("torchvision", f"0.29.{n}+{end}") for n, end in enumerate([best.label, "other"], 1)
        ],
    )
    assert (apart, versions["video"], "kern" in versions) == ({}, "1.0", False)
    assert versions["torchvision"].startswith("0.29.1+rocm") and "rocm" in versions["triton"]


@pytest.mark.slow
def test_one_that_wants_another_torch_or_cuda_gives_way_to_the_rest(locked):
    needs = {"pinning": ["torch==99.0"], "green": ["nvidia-cublas"], "modest": ["torch"], "nvidia-cublas": []}
    versions, apart = locked(
        [row("pinning"), row("green"), row("modest")],
        [Package(name, "1.0", requires) for name, requires in needs.items()],
    )
    assert versions.keys() & needs.keys() == {"modest"}
    assert "torch==99.0" in apart["pinning"]
    assert "nvidia-cublas, which only CUDA can use" in apart["green"]
