import pytest

from tests.support.planning import case, codes, plan_of
from trainready.core.errors import BadInput


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("mi50-linux-new-system-rocm", "-DCOMPUTE_BACKEND=hip -DBNB_ROCM_ARCH=gfx906 -DROCM_VERSION=63"),
        ("jetson-agx-orin-jetpack-6", "-DCOMPUTE_BACKEND=cuda -DCOMPUTE_CAPABILITY=87"),
    ],
)
def test_bitsandbytes_is_compiled_where_no_wheel_has_the_gpu(name, flags):
    plan = plan_of(case(name))
    best = plan.candidates[0]
    assert [(build.package, build.env) for build in best.source_builds] == [
        ("bitsandbytes", {"CMAKE_ARGS": flags})
    ]
    assert "four_bit" not in best.disabled
    assert not any("bitsandbytes" in line for line in best.requirements)
    assert any("has never been run" in finding.message for finding in plan.findings)


def test_nothing_is_compiled_where_a_wheel_fits():
    assert "source-build" not in codes(plan_of(case("h100-linux-driver-580")))


def test_a_requested_recipe_gets_this_machines_architectures():
    best = plan_of(case("rtx-4070-linux-nouveau"), extras=("flash-attn", "xformers")).candidates[0]
    flash, xformers = best.source_builds
    assert (flash.env["FLASH_ATTN_CUDA_ARCHS"], xformers.env["TORCH_CUDA_ARCH_LIST"]) == ("80", "8.9")
    assert "einops" in best.requirements


def test_a_request_that_no_recipe_meets_leaves_the_rest_of_the_plan():
    plan = plan_of(case("tesla-t4-notebook-container-driver-550"), extras=("flash-attn",))
    assert (plan.candidates[0].source_builds, codes(plan)["profile-unavailable"]) == ((), "warning")
    with pytest.raises(BadInput, match="names no profile"):
        plan_of(case("h100-linux-driver-580"), extras=("flash",))
