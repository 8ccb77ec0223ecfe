"""The user's variables win over the plan's: under `run`, `env` and `train`, and in an editor's Python."""

import os
import sys
from types import SimpleNamespace

import pytest

from tests.support.planning import case, manifests, plan_of
from trainready.cli.render.plans import plan_rows, variable_rows
from trainready.env import variables
from trainready.env.store.generation import Record
from trainready.hardware.detect.presets import preset_machine
from trainready.llamacpp.build import LlamaCpp
from trainready.resolve.request import Request
from trainready.resolve.resolver import resolve
from trainready_runtime import startup
from trainready_runtime.core import compilers
from trainready_runtime.core.variables import settle

OVERRIDE, BLAS = "HSA_OVERRIDE_GFX_VERSION", "TORCH_BLAS_PREFER_HIPBLASLT"
RADEON, STRIX, MIXED = (
    "rx6900xt-linux-nixos",
    "strix-halo-linux-small-carveout",
    "rx7900xtx-rx9070xt-linux-mixed",
)


def preset(name, **request):
    return resolve(preset_machine(name, manifests()), Request(**request), manifests())


def by_manager(venv, plan, env):
    record = Record(
        created="",
        request=plan.request,
        candidate=plan.candidates[0],
        python="3.12",
        runtime="",
        archs=(),
        os=plan.machine.system.os,
        masks=variables.masks_in(plan.machine.env),
    )
    generation = SimpleNamespace(venv=venv, folder=venv)
    return variables.applied(env, variables.changes(generation, record, env))


@pytest.fixture(params=["manager", "start-up file"])
def seen_by(request, tmp_path, monkeypatch):
    def at_start(venv, plan, env):
        site = venv / ("Lib/site-packages" if sys.platform == "win32" else "lib/python3/site-packages")
        site.mkdir(parents=True, exist_ok=True)
        variables.write_startup_file(venv, plan.candidates[0])
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", changed := dict(env))
            patch.setattr(startup, "hold", lambda venv: 0)
            startup.prepare(str(site))
        return changed

    way = by_manager if request.param == "manager" else at_start
    return lambda plan, env, name="venv": way(tmp_path / name, plan, env)


def test_the_users_values_stay_and_the_plan_fills_in_the_rest(seen_by):
    theirs = {BLAS: "1", "TRITON_CACHE_DIR": "/mine", "ROCM_PATH": "/opt/rocm", OVERRIDE: "10.3.0"}
    plan = plan_of(case(RADEON))
    assert seen_by(plan, {})[BLAS] == "0"
    assert seen_by(plan, theirs).items() >= (theirs | {"DISABLE_ADDMM_CUDA_LT": "1"}).items()


def test_only_the_override_that_the_plan_reported_as_harmful_is_dropped(seen_by):
    plan = plan_of(case(STRIX, env={OVERRIDE: "11.0.0"}))
    assert OVERRIDE not in seen_by(plan, {OVERRIDE: "11.0.0"})
    assert seen_by(plan, {OVERRIDE: "11.5.0"})[OVERRIDE] == "11.5.0"


def test_a_harmful_override_gives_way_to_the_one_that_the_build_needs(seen_by):
    snapshot = case(RADEON, env={OVERRIDE: "11.0.0"})
    plan = plan_of(snapshot)
    plan.candidates[0].env[OVERRIDE] = "10.3.0"
    assert seen_by(plan, {OVERRIDE: "11.0.0"})[OVERRIDE] == "10.3.0"


@pytest.mark.parametrize("mask", ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"])
def test_any_mask_of_the_users_sets_the_plans_aside(seen_by, mask):
    plan = plan_of(case(MIXED), gpus=("1",))
    assert variables.masks_in(seen_by(plan, {})) == {"HIP_VISIBLE_DEVICES": "1"}
    assert variables.masks_in(seen_by(plan, {mask: "0"})) == {mask: "0"}


def test_a_mask_that_the_plan_was_made_under_is_narrowed(seen_by):
    theirs = {"HIP_VISIBLE_DEVICES": "0,1"}
    plan = plan_of(case(MIXED, env=theirs), gpus=("1",))
    narrowed = seen_by(plan, theirs)
    assert narrowed["HIP_VISIBLE_DEVICES"] == seen_by(plan, narrowed)["HIP_VISIBLE_DEVICES"] == "1"


def test_what_another_environment_has_set_is_not_taken_for_the_users(seen_by, tmp_path):
    shell = seen_by(plan_of(case(RADEON)), {}, "first") | {"DISABLE_ADDMM_CUDA_LT": "0"}
    env = seen_by(plan_of(case("h100-linux-driver-580")), shell, "second")
    assert env["TRITON_CACHE_DIR"] == str(tmp_path / "second/cache/triton")
    assert (env.get(BLAS), env["DISABLE_ADDMM_CUDA_LT"]) == (None, "0")


@pytest.mark.parametrize(
    "snapshot", [case(STRIX, env={OVERRIDE: "11.0.0"}), case("strix-halo-wsl-librocdxg"), case(MIXED)]
)
def test_explain_gives_a_reason_for_each_variable(snapshot, tmp_path):
    plan = plan_of(snapshot, gpus=("0",))
    rows = dict(variable_rows(plan))
    named = " ".join(rows)
    planned = variables.fixed_changes(tmp_path, plan.candidates[0]) | variables.constraint_variables(
        tmp_path, {}
    )
    assert [name for name in planned if name not in named] == []
    assert all(rows.values())


def test_a_plan_shows_the_users_value_where_that_will_apply(monkeypatch):
    plan = preset("gfx1100-wsl")
    monkeypatch.setenv(BLAS, "1")
    shown = f"{BLAS}=1 (yours, instead of 0)"
    assert shown in dict(variable_rows(plan))
    assert shown in [line for _, line in plan_rows(plan)]
    # What an earlier `trainready env` has set is not the user's.
    for name, value in settle({BLAS: "1"}, {}, (), {}).items():
        monkeypatch.setenv(name, value)
    assert f"{BLAS}=0" in dict(variable_rows(plan))


def test_under_wsl_every_build_of_amds_gets_the_bridge_and_no_profiler():
    candidates = preset("gfx1100-wsl").candidates
    assert "amd-rocm7.14" in {each.build for each in candidates}
    assert all(each.links and each.env["ROCPROFILER_REGISTER_ENABLED"] == "0" for each in candidates)
    assert "ROCPROFILER_REGISTER_ENABLED" not in preset("gfx1100-linux").candidates[0].env


@pytest.mark.parametrize(
    ("name", "forced"),
    [("gfx1100-linux", True), ("gfx1151-linux", False), ("gfx1201-linux", False), ("gfx1151-windows", True)],
)
def test_rocblas_is_preferred_only_where_hipblaslt_is_not_known_to_be_good(name, forced):
    assert (BLAS in preset(name).candidates[0].env) == forced


def test_amd_on_windows_gets_tinycc_unless_there_is_visual_studio_or_a_cc(tmp_path):
    venv, plan = tmp_path / "venv", preset("gfx1151-windows")
    headers = [
        "Microsoft Visual Studio/2022/BuildTools/VC/Tools/MSVC/14.44/include/vcruntime.h",
        "Windows Kits/10/Include/10.0.26100.0/ucrt/stdlib.h",
    ]
    programs = [f"venv/Lib/site-packages/{each}" for each in (compilers.ROCM_CLANG, compilers.TINY_CC)]
    env, found = {"PROGRAMFILES(X86)": str(tmp_path)}, []
    for name in (*programs, *headers):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
        found.append(by_manager(venv, plan, env).get("CC"))
    tiny_cc = str(tmp_path / programs[1])
    assert found == [None, tiny_cc, tiny_cc, None]
    assert by_manager(venv, plan, {"CC": "gcc"})["CC"] == "gcc"


def test_llama_cpp_heeds_the_users_values_but_keeps_the_devices_it_was_proven_on(monkeypatch):
    build = LlamaCpp(folder="", origin="prebuilt", env={BLAS: "0", "HIP_VISIBLE_DEVICES": "1"})
    monkeypatch.setenv(BLAS, "1")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "0,1")
    assert (build.variables()[BLAS], build.variables()["HIP_VISIBLE_DEVICES"]) == ("1", "1")
