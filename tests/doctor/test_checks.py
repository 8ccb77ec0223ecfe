"""The checks on made-up observations, for breakages that need hardware or a system that is not at hand."""

import pytest
from msgspec.structs import replace

from tests.support.planning import case, manifests, plan_of
from trainready.core.versions import numbers
from trainready.doctor.checks import diagnose
from trainready.doctor.diagnosis import Case
from trainready.doctor.observation import Interpreter, Observation, Stored, Surroundings
from trainready.doctor.repair import steps
from trainready.env.inspect.contents import Build, Package
from trainready.env.inspect.integrity import Damage
from trainready.env.store.evidence import Evidence
from trainready.env.store.generation import Record

RADEON, STRIX = "rx6900xt-linux-nixos", "strix-halo-linux-small-carveout"
WINDOWS, H100, NO_GPU = (
    "r9700-windows-adapterram-cap",
    "h100-linux-driver-580",
    "cpu-vm-virtual-display-with-toolkit",
)
PYTHON = Interpreter("3.12.4", "/env/site", has_headers=True, user_site=None, is_isolated=True)
PASSED = Evidence(
    passed=True, device="cpu", os="linux", checks=(), command="trainready verify", created="", seconds=1
)


def healthy(machine):
    """An environment of ours, as an install on that machine leaves it."""
    plan = plan_of(case(machine))
    best = plan.candidates[0]
    versions = {"torch": best.version, "bitsandbytes": "0.50.2", "trainready-runtime": "0.1"}
    versions |= dict.fromkeys(best.device_packages, best.version)
    record = Record(
        created="",
        request=plan.request,
        candidate=best,
        python="3.12",
        runtime="",
        archs=(),
        os=plan.machine.system.os,
        installed=versions,
    )
    runtime = "".join(map(str, numbers(best.runtime or "")[:2]))
    seen = Observation(
        path="/env",
        stored=Stored(number=1, record=record, locked=versions),
        evidence=PASSED,
        interpreter=PYTHON,
        packages=tuple(Package(*each) for each in versions.items()),
        builds={"torch": Build(best.version, best.backend.replace("mps", "cpu"), best.runtime)},
        bitsandbytes_libraries=(f"libbitsandbytes_{best.backend}{runtime}",),
        damage=Damage(triton_owners=("triton",)),
    )
    return Case(seen, plan, manifests())


def changed(whole, *packages, **changes):
    """With those packages installed, in place of any namesakes."""
    by_name = {package.name: package for package in (*whole.seen.packages, *packages)}
    return replace(whole, seen=replace(whole.seen, packages=tuple(by_name.values()), **changes))


def found(examined):
    """By code, without what the plan says of the machine."""
    return {
        each.finding.code: each for each in diagnose(examined) if each.finding not in examined.plan.findings
    }


def only(examined, code, severity, repair):
    diagnoses = found(examined)
    assert list(diagnoses) == [code]
    assert (diagnoses[code].finding.severity, diagnoses[code].repair) == (severity, repair)
    return diagnoses[code].finding


@pytest.mark.parametrize(
    "machine", [RADEON, STRIX, WINDOWS, H100, NO_GPU, "apple-m2-pro-macos-15", "arc-b580-linux"]
)
def test_a_fresh_install_has_no_finding(machine):
    assert found(healthy(machine)) == {}


@pytest.mark.parametrize("build", [Build("2.9.0+cpu", "cpu", None), Build("2.9.0", "cuda", "12.8")])
@pytest.mark.parametrize("machine", [RADEON, WINDOWS])
def test_a_rocm_torch_that_was_replaced_is_the_one_finding(machine, build):
    examined = changed(
        healthy(machine),
        Package("torch", build.version),
        builds={"torch": build},
        failed_imports={"torch": "no"},
    )
    assert (
        f"torch {build.version} is installed in place of"
        in only(examined, "torch-replaced", "error", "restore").message
    )


def test_an_unlabelled_cuda_build_of_the_planned_version_is_seen_through():
    whole = healthy("apple-m2-pro-macos-15")
    examined = changed(whole, builds={"torch": Build(whole.candidate.torch, "cuda", "13.0")})
    assert "is a cuda build" in only(examined, "torch-replaced", "error", "restore").message


@pytest.mark.parametrize(
    ("then", "now", "words"),
    [
        (NO_GPU, RADEON, "it is a cpu build"),
        (H100, RADEON, "it is a cuda build"),
        (RADEON, NO_GPU, "none is here now"),
    ],
)
def test_another_gpu_needs_another_torch(then, now, words):
    examined = replace(healthy(then), plan=plan_of(case(now)))
    assert words in only(examined, "torch-unsuited", "error", "replan").message


def test_a_radeon_of_another_family_needs_its_own_code():
    examined = replace(healthy("rx7900xt-windows-index-mask"), plan=plan_of(case(WINDOWS)))
    assert "gfx1201" in only(examined, "torch-unsuited", "error", "replan").message


def test_a_bitsandbytes_that_gives_nan_on_amd_is_fine_on_nvidia():
    def old(machine):
        whole = healthy(machine)
        return changed(whole, Package("bitsandbytes", "0.49.2"), stored=replace(whole.seen.stored, locked={}))

    assert "NaN" in only(old(RADEON), "package-known-bad", "error", "restore").message
    assert found(old(H100)) == {}


@pytest.mark.parametrize(
    ("machine", "runtime", "library", "suits"),
    [
        (H100, "13.0", "cuda128", False),
        (H100, "12.9", "cuda128", True),
        (RADEON, "7.14.0", "rocm72", True),
        (RADEON, "7.2.1", "rocm714", False),
        (RADEON, "7.2.1", "rocm64", False),
        (RADEON, "7.2.1", "cuda72", False),
    ],
)
def test_bitsandbytes_needs_a_library_for_torchs_runtime(machine, runtime, library, suits):
    whole = healthy(machine)
    builds = {"torch": replace(whole.seen.builds["torch"], runtime=runtime)}
    examined = changed(whole, builds=builds, bitsandbytes_libraries=(f"libbitsandbytes_{library}",))
    assert list(found(examined)) == ([] if suits else ["bitsandbytes-unsuited"])


def test_numpy_2_is_named_only_beside_a_torch_built_for_numpy_1():
    def beside(version):
        packages = (Package("torch", version), Package("numpy", "2.1.0"))
        builds = {"torch": Build(version, "cpu", None)}
        seen = Observation(path="/env", interpreter=PYTHON, packages=packages, builds=builds)
        return found(Case(seen, plan_of(case(NO_GPU)), manifests()))

    assert "package-known-bad" in beside("2.2.2+cpu")
    assert "package-known-bad" not in beside("2.3.0+cpu")


@pytest.mark.parametrize(
    ("package", "failure", "words"),
    [
        (Package("torchvision", "0.28.0+cu130"), None, "torchvision is a cu130 build"),
        (Package("flash-attn", "2.8.3+cu12torch2.4cxx11abiFALSE"), None, "compiled for torch 2.4"),
        (Package("xformers", "0.0.33"), "libcudart.so.12 is missing", "libcudart.so.12 is missing"),
        (Package("torchao", "0.14.0"), "no torch.distributed", "no torch.distributed"),
    ],
)
def test_an_extension_for_another_torch_is_dropped(package, failure, words):
    examined = changed(healthy(WINDOWS), package, failed_imports={package.name: failure} if failure else {})
    assert words in only(examined, "extension-mismatch", "error", "drop").message
    assert f"leave out {package.name}" in steps(examined, diagnose(examined))


def test_a_locked_extension_is_restored_since_the_lock_would_bring_it_back():
    whole = healthy(H100)
    stored = replace(whole.seen.stored, locked=whole.locked | {"flash-attn": "2.8.3"})
    failed = {"flash-attn": "undefined symbol"}
    examined = changed(whole, Package("flash-attn", "2.8.3"), stored=stored, failed_imports=failed)
    only(examined, "extension-mismatch", "error", "restore")


def test_only_the_rival_that_the_user_added_is_dropped():
    whole = healthy(H100)
    torch = Package("torch", whole.candidate.version, ("nvidia-nccl-cu13",))
    examined = changed(whole, torch, Package("nvidia-nccl-cu13", "2.0"), Package("nvidia-nccl-cu12", "2.0"))
    only(examined, "runtime-conflict", "error", "drop")
    assert found(examined)["runtime-conflict"].packages == ("nvidia-nccl-cu12",)


def test_a_torch_that_ends_the_process_is_named_with_its_status():
    examined = changed(healthy(WINDOWS), failed_imports={"torch": "the process ended with status 3221225477"})
    assert "3221225477" in only(examined, "import-failed", "error", "restore").message


@pytest.mark.parametrize(
    ("changes", "code", "command"),
    [
        ({"surroundings": Surroundings(has_compiler=False)}, "compiler-missing", "sudo apt install gcc"),
        (
            {"interpreter": replace(PYTHON, has_headers=False)},
            "python-headers-missing",
            "sudo apt install python3.12-dev",
        ),
    ],
)
def test_tritons_tools_are_asked_for_only_with_a_gpu(changes, code, command):
    assert only(changed(healthy(H100), **changes), code, "warning", None).command == command
    assert found(changed(healthy(NO_GPU), **changes)) == {}


def test_a_bad_patch_release_and_another_minor_of_python():
    whole = healthy(H100)
    stored = replace(whole.seen.stored, record=replace(whole.seen.stored.record, python="3.13"))
    bad = replace(PYTHON, version="3.13.8")
    only(changed(whole, stored=stored, interpreter=bad), "python-bad", "error", "restore")
    assert (
        "made for Python 3.13"
        in only(changed(whole, stored=stored), "python-missing", "error", "restore").message
    )


def test_broken_firmware_is_named_only_for_the_gpu_that_it_breaks():
    broken = Surroundings(firmware="20251125")
    assert (
        "restart" in only(changed(healthy(STRIX), surroundings=broken), "firmware-broken", "error", None).fix
    )
    assert found(changed(healthy(RADEON), surroundings=broken)) == {}
    assert found(changed(healthy(STRIX), surroundings=Surroundings(firmware="20260110"))) == {}


def test_a_long_path_on_windows_matters_only_without_long_paths():
    whole, long = healthy(WINDOWS), "C:\\Users\\" + "x" * 70
    off, on = Surroundings(long_paths=False), Surroundings(long_paths=True)
    assert (
        "LongPathsEnabled"
        in only(changed(whole, path=long, surroundings=off), "path-too-long", "warning", None).command
    )
    assert found(changed(whole, path=long, surroundings=on)) == {}
    assert found(changed(whole, path="C:\\tr", surroundings=off)) == {}


@pytest.mark.parametrize(
    ("around", "code", "severity", "words"),
    [
        (Surroundings(has_vc_runtime=False), "vc-runtime-missing", "error", "vc_redist.x64.exe"),
        (Surroundings(free_bytes=10**8), "disk-low", "warning", "trainready clean"),
        (Surroundings(installer_variables=("UV_INDEX",)), "installer-settings", "info", "unset it"),
    ],
)
def test_what_is_the_systems_is_told_and_not_repaired(around, code, severity, words):
    assert words in only(changed(healthy(WINDOWS), surroundings=around), code, severity, None).fix


@pytest.mark.parametrize(("blame", "repair"), [("build", "restore"), ("machine", "verify")])
def test_a_failed_smoke_test_is_rebuilt_only_where_the_build_is_to_blame(blame, repair):
    evidence = replace(PASSED, passed=False, blame=blame, cause="the loss is NaN")
    examined = changed(healthy(RADEON), evidence=evidence)
    assert "the loss is NaN" in only(examined, "verification-failed", "error", repair).message


def test_an_unproven_generation_is_not_pointed_to():
    whole = healthy(H100)
    stored = replace(whole.seen.stored, is_active=False, state_fault="it is not JSON")
    assert {each.repair for each in found(changed(whole, stored=stored, evidence=None)).values()} == {
        "verify"
    }


@pytest.mark.parametrize(
    ("version", "requires", "fits"),
    [
        ("0.29.0a0+rocm10.1.0", "torch", True),
        ("0.28.0+rocm10.1.0", "torch", False),
        ("0.30.0+rocm10.1.0", "torch", False),
        ("0.30.0+rocm10.1.0", "torch>=2.14", True),  # its own word counts before the table's
    ],
)
def test_amds_torchvision_is_judged_by_the_table_since_it_names_no_torch(version, requires, fits):
    examined = changed(healthy(WINDOWS), Package("torchvision", version, requires=(requires,)))
    assert examined.candidate.version == "2.14.0+rocm10.1.0"
    messages = [each.finding.message for each in found(examined).values()]
    assert ["compiled for another torch (this one takes 0.29.0)" in each for each in messages] == (
        [] if fits else [True]
    )


def test_a_missing_compiler_on_windows_gets_windows_advice():
    around = Surroundings(has_compiler=False, compiler_remedy="install Visual Studio's C++ build tools")
    finding = found(changed(healthy(WINDOWS), surroundings=around))["compiler-missing"].finding
    assert "Visual Studio" in finding.fix and "apt" not in finding.fix


def test_a_variable_of_the_users_in_place_of_the_plans_is_named_with_the_plans_reason():
    around = Surroundings(overrides={"TORCH_BLAS_PREFER_HIPBLASLT": "1"})
    finding = found(changed(healthy(RADEON), surroundings=around))["variable-overridden"].finding
    assert "HIPBLASLT=1" in finding.message and "compiles for minutes" in finding.message


def test_a_harmful_override_that_was_set_after_the_install_is_an_error():
    override = {"HSA_OVERRIDE_GFX_VERSION": "11.0.0"}
    examined = changed(healthy(STRIX), surroundings=Surroundings(overrides=override))
    examined = replace(examined, plan=plan_of(case(STRIX, env=override)))
    findings = [each.finding for each in diagnose(examined) if each.finding.code == "gfx-override-harmful"]
    assert [each.severity for each in findings] == ["error"]


def test_variables_that_the_manifests_have_changed_since_do_not_make_torch_unsuited():
    whole = healthy(RADEON)
    older = replace(whole.candidate, env={"DISABLE_ADDMM_HIP_LT": "1"})
    stored = replace(whole.seen.stored, record=replace(whole.seen.stored.record, candidate=older))
    assert not found(changed(whole, stored=stored))


@pytest.mark.parametrize(("length", "warns"), [(61, False), (62, True)])
def test_the_longest_path_in_amds_torch_counts_towards_windows_limit(length, warns):
    examined = changed(healthy(WINDOWS), path="C" * length, surroundings=Surroundings(long_paths=False))
    assert ("path-too-long" in found(examined)) == warns


def test_a_stale_triton_cache_of_the_users_choosing_is_never_cleared():
    only(
        changed(healthy(RADEON), surroundings=Surroundings(stale_triton_cache="/mine")),
        "triton-cache-stale",
        "info",
        None,
    )
