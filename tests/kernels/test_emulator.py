"""The emulator on small programs, with results worked out from AMD's descriptions of the instructions."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ci.amd_emulator.errors import KernelFault, Unsupported
from ci.amd_emulator.launch import Kernel

ROOT = Path(__file__).parents[2]
# s[4:5] points at the output, v0 is the thread's number, and each thread stores its v1.
TEMPLATE = """
.amdgcn_target "amdgcn-amd-amdhsa--{target}"
s_load_b64 s[4:5], s[0:1], 0x0
v_mov_b32 v1, 0
{body}
v_lshlrev_b32 v7, 2, v0
global_store_b32 v7, v1, s[4:5]
s_endpgm
.amdhsa_kernel sample
.amdhsa_kernarg_size 24
.amdhsa_user_sgpr_count 2
.amdhsa_system_sgpr_workgroup_id_x 1
.amdhsa_system_sgpr_workgroup_id_y 1
.amdhsa_next_free_vgpr 8
.amdhsa_wavefront_size32 {wave32}
.offset: 0 .size: 8 .value_kind: global_buffer
.offset: 8 .size: 8 .value_kind: global_buffer
.offset: 16 .size: 8 .value_kind: global_buffer
"""


def run(body, target="gfx1100", waves=1, grid=(1,)):
    lanes = 64 if target == "gfx942" else 32
    assembly = TEMPLATE.format(target=target, body=body.replace("; ", "\n"), wave32=int(lanes == 32))
    out = torch.zeros(waves * lanes, dtype=torch.uint32, device="cpu")  # also on a machine with a GPU
    Kernel(assembly).launch(grid, waves, 256, [out])
    return out.tolist()


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("v_bfe_i32 v1, 0x60, 4, 3", 0xFFFFFFFE),
        ("v_bfe_u32 v1, 0x60, 4, 3", 6),
        ("s_bfe_u32 s6, 0xabcd, 0x80004; v_mov_b32 v1, s6", 0xBC),
        ("v_mov_b32 v2, 0x80332211; v_perm_b32 v1, 0x44, v2, 0x090c0401", 0xFF004422),
        ("s_mov_b32 s6, 5; s_bitset1_b32 s6, 35; s_bitset0_b32 s6, 0; v_mov_b32 v1, s6", 12),
        ("v_mul_hi_i32 v1, -2, 3", 0xFFFFFFFF),
        ("v_mul_hi_u32 v1, -2, 3", 2),
        ("v_mul_u32_u24 v1, 0x1000002, 3", 6),
        ("v_cvt_u32_f32 v1, -1.0", 0),
        ("v_sub_nc_u32_e64 v1, 2, 3 clamp", 0),
        ("v_sub_nc_u32_e64 v1, 5, 3 clamp", 2),
        ("v_add_nc_u32_e64 v1, -2, 3 clamp", 0xFFFFFFFF),
        ("v_max_f32 v1, 0x7fc00000, -|2.0|", 0xC0000000),
        ("v_mov_b32 v1, 0x11112222; v_mov_b16 v1.h, 0x3333", 0x33332222),
        ("s_movk_i32 s6, 0xfffe; v_mov_b32 v1, s6", 0xFFFFFFFE),
        ("s_add_u32 s6, -1, 1; s_addc_u32 s6, 5, 0; v_mov_b32 v1, s6", 6),
        ("v_sub_co_u32 v2, vcc_lo, 0, 1; v_sub_co_ci_u32 v1, null, 5, 0, vcc_lo", 4),
        ("v_mov_b32 v2, 9; v_dual_mov_b32 v2, 1 :: v_dual_mov_b32 v1, v2", 9),
    ],
)
def test_arithmetic(body, expected):
    assert run(body) == [expected] * 32


def test_a_16_bit_result_clears_the_upper_half_only_on_cdna():
    body = "v_mov_b32 v1, 0x11112222; v_add_u16 v1, 1, v1"
    assert (run(body)[0], run(body, "gfx942")[0]) == (0x11112223, 0x2223)


def test_a_constant_stands_for_both_elements_of_a_packed_fp32_operand():
    assert run("v_pk_add_f32 v[2:3], 0.5, 0.5; v_mov_b32 v1, v3", "gfx942")[0] == 0x3F800000


def test_lanes_that_are_switched_off_keep_their_values():
    assert run("v_cmpx_gt_u32 3, v0; v_mov_b32 v1, 7; s_mov_b32 exec_lo, -1") == [7] * 3 + [0] * 29


def test_a_shift_between_lanes_stays_within_rows():
    body = "v_mov_b32 v1, 99; v_mov_b32_dpp v1, v0 row_shr:2 row_mask:0xf bank_mask:0xf"
    assert run(body) == [99, 99, *range(14), 99, 99, *range(16, 30)]
    assert run(f"{body} bound_ctrl:1") == [0, 0, *range(14), 0, 0, *range(16, 30)]


def test_each_wave_loops_as_often_as_its_own_registers_say():
    loop = "again:; v_add_nc_u32 v1, 1, v1; s_sub_u32 s6, s6, 32; s_cbranch_scc0 again"
    assert run(f"v_readfirstlane_b32 s6, v0; {loop}", waves=4)[::32] == [1, 2, 3, 4]


def test_waves_see_each_others_lds_only_after_a_barrier():
    body = "v_lshlrev_b32 v2, 2, v0; ds_store_b32 v2, v0; {}; v_xor_b32 v2, 128, v2; ds_load_b32 v1, v2"
    swapped = [*range(32, 64), *range(32)]
    assert run(body.format("s_barrier"), waves=2) == swapped
    assert run(body.format("s_nop 0"), waves=2) != swapped


@pytest.mark.parametrize(("target", "x", "y"), [("gfx1100", "s2", "s3"), ("gfx1201", "ttmp9", "ttmp7")])
def test_every_group_of_a_grid_adds_its_share(target, x, y):
    body = f"v_mad_u32_u24 v2, {y}, 100, {x}; v_cvt_f32_u32 v2, v2"
    body += "; global_atomic_add_f32 v1, v2, s[4:5]; s_endpgm"
    total = torch.tensor(run(body, target, grid=(50, 3))[:1], dtype=torch.uint32).view(torch.float32)
    assert total == 32 * sum(100 * y + x for x in range(50) for y in range(3))


@pytest.mark.parametrize(
    ("body", "error", "words"),
    [
        ("s_endpgm; v_new_f32 v1, v0", Unsupported, "at `v_new_f32 v1, v0`: .* docs/dev/amd-emulator.md"),
        ("v_add_f32 v1, v0, v0 clamp", Unsupported, "the modifier `clamp`"),
        ("v_mov_b32 v1, src_shared_base", Unsupported, "the operand `src_shared_base`"),
        ("global_load_b32 v1, v1, s[4:5] offset:126", KernelFault, "outside the storage"),
        ("ds_load_b64 v[1:2], v1 offset:252", KernelFault, "256 bytes of LDS"),
        ("again:; s_branch again", KernelFault, "does not end"),
    ],
)
def test_what_cannot_be_executed_is_named(monkeypatch, body, error, words):
    monkeypatch.setattr("ci.amd_emulator.launch.MAX_BRANCHES", 100)
    with pytest.raises(error, match=words):
        run(body)


LATER_KERNELS = """
import triton

@triton.jit
def helper(x):
    return x

@triton.heuristics({})
@triton.jit
def later(x):
    helper(x)
"""


@pytest.mark.slow
def test_a_kernel_that_no_test_launched_fails_the_run(tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "added.py").write_text(LATER_KERNELS)
    code = (
        f"import pytest, trainready_kernels as k; k.__path__.append({str(tmp_path)!r}); exit(pytest.main())"
    )
    arguments = ["-p", "amd_emulator.plugin", "-p", "no:cacheprovider", "--confcutdir", "tests/kernels"]
    arguments += ["tests/kernels/test_passes.py::test_copy", f"--record={tmp_path / 'record.json'}"]
    path = os.pathsep.join([str(ROOT / "ci"), str(ROOT / "src"), str(ROOT / "kernels")])
    environment = os.environ | {"EMULATED_GPU": "gfx1100", "PYTHONPATH": path}
    done = subprocess.run(
        [sys.executable, "-c", code, *arguments],
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )

    assert done.returncode == 1
    assert "1 passed" in done.stdout
    missed = {line.split(".")[-1] for line in done.stdout.splitlines() if line.startswith("FAILED: no test")}
    assert {"later", "_lora_up_backward"} <= missed
    assert not {"helper", "own_tile", "_copy"} & missed
    assert '"passed": false' in (tmp_path / "record.json").read_text()
