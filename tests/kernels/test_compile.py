import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="the script forks")]

ROOT = Path(__file__).parents[2]
KERNELS = {
    "_rms_norm_forward",
    "_rms_norm_input_gradient",
    "_rms_norm_weight_gradient",
    "_rope_rotate",
    "_head_norm",
    "_swiglu_forward",
    "_swiglu_backward",
    "_cross_entropy_rows",
    "_copy",
    "_dequantize",
}
FUSED = {"_fill_and_lora_down", "_add_partials", "_lora_up_backward", "_glu_lora_backward"}
SOFTMAX = {"_causal_softmax"}  # four warps for a row of scores, unless it is long
SCORES = {"_output_dots", "_score_gradient", "_band_gradient", "_band_times_keys", "_band_times_queries"}
EXPERTS = {"_grouped_matmul", "_factor_gradient", "_copy_factor", "_expert_glu"}
DELTA_NET = {
    "_conv",
    "_conv_transposed",
    "_gated_norm",
    "_prepare_chunks",
    "_scan",
    "_scan_backward",
    "_pair_gradients",
    "_query_key_gradients",
    "_gate_gradients",
}


def compile_kernels(*arguments, prelude=""):
    code = f"{prelude}\nimport sys; from ci.compile_kernels import main; sys.exit(main())"
    command = [sys.executable, "-c", code, "--json", *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.stdout, result.stderr
    return result.returncode, json.loads(result.stdout)["targets"]


def test_no_kernel_is_left_out():
    """`compile_planned.py` has the other targets."""
    status, targets = compile_kernels("gfx1100", "sm_90", "--dtype", "bf16", "--model", "llama-8b")
    assert {name: target["problems"] for name, target in targets.items()} == {"gfx1100": [], "sm_90": []}
    assert status == 0
    for name, target in targets.items():
        fp8 = set() if name == "gfx1100" else {"_quantize_rows"}
        expected = KERNELS | SOFTMAX | SCORES | FUSED | DELTA_NET | EXPERTS | fp8
        assert {kernel["name"] for kernel in target["kernels"]} == expected
        assert {kernel["threads"] for kernel in target["kernels"] if kernel["name"] in KERNELS | fp8} == {512}
        assert {kernel["threads"] for kernel in target["kernels"] if kernel["name"] in SOFTMAX} == {128, 512}


def test_exceeded_limits_and_an_unknown_target_fail():
    too_much = (
        "import os; os.environ.pop('TRITON_INTERPRET', None)\n"
        "from trainready_kernels import launch; launch.THREADS = 2048"
    )
    status, targets = compile_kernels(
        "gfx942", "gfx000", "--dtype=fp32", "--model=llama-8b", prelude=too_much
    )
    assert status == 1
    assert "has 2048 threads; the limit is 1024" in targets["gfx942"]["problems"][0]
    assert targets["gfx000"]["problems"][0].startswith("does not compile")


def test_the_fused_products_are_compiled_at_every_rank_and_alignment_that_they_take():
    from ci.compile_kernels import MODELS
    from trainready_kernels.fused_adapters import can_fuse

    def fuses(rank, widths):
        return can_fuse("gfx1151", torch.bfloat16, rank, widths)

    cases = [(rank, model.fused_widths) for model in MODELS.values() for rank in model.fused_ranks]
    assert all(fuses(*case) for case in cases)
    assert {rank for rank, _ in cases} == {rank for rank in range(1, 257) if fuses(rank, [4096])}
    remainders = {width % 16 for _, widths in cases for width in widths}
    assert remainders == {width % 16 for width in range(1, 17) if fuses(16, [width])}


def test_each_target_is_compiled_as_its_plan_would_have_it():
    from ci.compile_planned import TARGETS, planned

    assert planned(["gfx1151", "gfx1151-windows"]) == {
        ("3.9", "bf16"): ["gfx1151"],
        ("3.8", "bf16"): ["gfx1151"],
    }
    ways = {target: way for way, targets in planned(TARGETS).items() for target in targets}
    assert ways["gfx1030"] == ("3.8", "fp16")
    assert {dtype for target, (_, dtype) in ways.items() if target != "gfx1030"} == {"bf16"}


def test_precompiled_kernels_do_not_run_and_are_not_compiled_again(tmp_path):
    code = """
import torch, triton
from ci.compile_kernels import AbsentGpu, run_window_gradient
from trainready_kernels import launch

triton.runtime.driver.set_active(AbsentGpu("gfx1100"))  # which cannot run a kernel
compile_kernel, compiled = triton.compile, []
triton.compiler.compile = lambda *arguments, **options: (
    compiled.append(arguments[0].name) or compile_kernel(*arguments, **options)
)
launch.precompile(lambda: 1 / 0)  # an error must leave nothing switched on
for _ in range(2):
    launch.precompile(lambda: run_window_gradient(torch.bfloat16, 2048))
print(*compiled)
try:
    run_window_gradient(torch.bfloat16, 2048)
except Exception:
    print("launched")
"""
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=env, text=True)
    assert sorted(printed.split()) == sorted([*SCORES - {"_score_gradient"}, "launched"])
