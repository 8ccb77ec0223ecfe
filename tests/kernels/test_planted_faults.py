"""A fault planted in a kernel's assembly must fail that kernel's test, on every emulated GPU."""

import re

import pytest
import torch

from tests.kernels import test_adapters, test_delta_net, test_rms_norm
from tests.kernels.exact import TOLERANCE
from tests.kernels.mode import EMULATED_GPU

pytestmark = pytest.mark.skipif(not EMULATED_GPU, reason="ci/emulate_planned.py runs these")


def norm(kernels):
    test_rms_norm.test_output_and_gradients(kernels, torch.bfloat16, (3, 4096))


def norm_in_fp32(kernels):
    """A sum that takes a few lanes twice and a few never is still within bf16's tolerance."""
    test_rms_norm.test_eps_on_small_inputs(kernels, 1e-5)


def fused_products(kernels):
    from trainready_kernels.fused_adapters import FusedLoraOps

    case = torch.bfloat16, 33, 200, 520, 24, "gelu_pytorch_tanh"
    test_adapters.test_all_between_an_mlps_large_products(FusedLoraOps(kernels.passes), *case)


def delta_rule(kernels):
    heads = test_delta_net.make_heads()
    inputs = test_delta_net.rule_inputs(heads, [34], torch.bfloat16)
    test_delta_net.assert_rule_matches(kernels, *inputs, heads, [34], TOLERANCE[torch.bfloat16])


# The test, a pattern in the assembly with its replacement, and the error's words if the emulator must object.
FAULTS = {
    "no barrier in a reduction": (norm, r"\ts_barrier.*", "", None),
    "no barrier in a product": (fused_products, r"\ts_barrier.*", "", None),
    "no barrier in the delta rule": (delta_rule, r"\ts_barrier.*", "", None),
    "a wrong logarithm in the delta rule": (delta_rule, "v_log_f32", "v_sqrt_f32", None),
    "a wrong shift between lanes": (norm_in_fp32, "row_shr:4", "row_shr:3", None),
    "a wrong function": (norm, r"(v_(s_)?)rsq_f32", r"\1rcp_f32", None),
    "swapped factors": (fused_products, r"(v_(?:wmma|mfma)\w+ \S+) (\S+) (\S+)", r"\1 \3 \2", None),
    "lost atomics": (fused_products, r"\t\w+_atomic_add_f32.*", "", None),
    "bf16 taken for fp16": (fused_products, r"(v_(wmma|mfma)\w+)_bf16", r"\1_f16", None),
    "a store past the tensor": (norm, r"(buffer_store.*offen).*", r"\1 offset:4000", "outside the storage"),
    "a load past the LDS": (norm, r"(ds_(load|read)_b32 \S+ \w+).*", r"\1 offset:65000", "bytes of LDS"),
    "an unknown instruction": (norm, "s_endpgm", "v_new_f32 v0, v0", "know the instruction `v_new_f32`"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_fault_is_caught(kernels, emulated_gpu, fault):
    from amd_emulator.errors import EmulationError

    test, pattern, replacement, words = FAULTS[fault]
    planted = []

    def plant(assembly):
        changed, count = re.subn(pattern, replacement, assembly)
        planted.append(count)
        return changed

    emulated_gpu.fault = plant
    with pytest.raises(EmulationError, match=words) if words else pytest.raises(AssertionError):
        test(kernels)
    assert any(planted)


@pytest.mark.parametrize("test", [norm, norm_in_fp32, fused_products, delta_rule])
def test_the_same_tests_pass_without_a_fault(kernels, emulated_gpu, test):
    emulated_gpu.fault = lambda assembly: assembly
    test(kernels)
