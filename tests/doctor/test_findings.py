"""Each breakage of an environment, by itself, and what `doctor` says of it."""

import json
import os
import sys

import pytest

from tests.doctor import breakages as broken
from tests.doctor.breakages import codes, findings, install, messages, uv
from tests.support.cli import overwrite
from tests.support.fake_machine import inside, needs_bubblewrap
from tests.support.planning import case
from tests.support.tiny_stack import library

pytestmark = pytest.mark.slow
ISOLATED = [sys.executable, "-I", "-m", "trainready"]  # as the launcher starts it


def site(user):
    return user.site_packages(1)


def torch_in_place(label, cuda):
    def stage(user):
        release = broken.planned_torch(user).partition("+")[0]
        install(user, broken.torch(release + label, cuda=cuda))

    return stage


def name_a_deleted_generation(user):
    (user.home / "state.json").write_text('{"format": 1, "active": 7}')


def point_elsewhere(user):
    (user.home / "current").unlink()
    (user.home / "current").symlink_to(user.folder)


def lose_state_and_evidence(user):
    (user.home / "state.json").write_text("{")
    (user.environment(1) / "evidence.json").unlink()


def error(*names):
    return dict.fromkeys(names, "error")


BREAKAGES = {
    "torch of another label": (
        torch_in_place("+cu130", "13.0"),
        error("torch-replaced"),
        "+cu130 is installed",
    ),
    "an unlabelled CUDA torch": (
        torch_in_place("", "13.0"),
        error("torch-replaced"),
        "is installed in place of",
    ),
    "a torch with its own dependencies": (
        broken.torch_with_its_dependencies,
        error("torch-replaced"),
        "torch 2.5.1+cu124 is installed in place of",
    ),
    "torch uninstalled": (
        lambda user: uv(user, "uninstall", "torch"),
        error("torch-replaced"),
        "torch is not installed",
    ),
    "torchvision for another torch": (
        lambda user: install(user, broken.torchvision_for_another_torch()),
        error("extension-mismatch"),
        "torchvision 0.20.1 needs torch==2.5.1",
    ),
    "a second Triton": (
        lambda user: install(user, broken.second_triton()),
        error("triton-conflict"),
        "triton and triton-rocm share the folder",
    ),
    "two majors of NCCL": (
        lambda user: broken.pip_install(user, broken.nccl(12), broken.nccl(13)),
        error("runtime-conflict"),
        "nvidia-nccl-cu12 and nvidia-nccl-cu13",
    ),
    "a flash_attn that cannot be imported": (
        lambda user: install(user, broken.broken_flash_attn()),
        error("extension-mismatch"),
        "flash-attn cannot be imported (ImportError: flash_attn_2_cuda.so: undefined symbol)",
    ),
    "another version of a locked package": (
        lambda user: install(user, library("idna", "3.999")),
        {"package-changed": "warning"},
        "idna 3.999 has replaced",
    ),
    "too old a transformers": (
        lambda user: install(user, library("transformers", "3.0")),
        error("package-changed"),
        "transformers 3.0 has replaced",
    ),
    "a missing package": (
        lambda user: uv(user, "uninstall", "safetensors"),
        error("package-missing"),
        "has lost safetensors",
    ),
    "a missing file": (
        lambda user: (site(user) / "torch/lib/libtorch_cpu.so").unlink(),
        error("files-missing"),
        "torch has 1 missing file: torch/lib/libtorch_cpu.so",
    ),
    "a truncated file": (
        lambda user: broken.truncate(site(user) / "torch/__init__.py"),
        error("files-changed"),
        "torch has 1 altered file: torch/__init__.py",
    ),
    "an empty RECORD": (
        lambda user: overwrite(next(site(user).glob("peft-*/RECORD")), ""),
        error("files-missing"),
        "/RECORD",
    ),
    "the Python gone": (broken.lose_python, error("python-missing"), "removed/python3, is gone"),
    "pyvenv.cfg gone": (
        lambda user: (user.environment(1) / "pyvenv.cfg").unlink(),
        error("python-missing"),
        "pyvenv.cfg is gone",
    ),
    "the state damaged": (
        lambda user: (user.home / "state.json").write_text('{"format": 1, "act'),
        error("state-damaged"),
        "state.json: it is not JSON",
    ),
    "the state gone": (
        lambda user: (user.home / "state.json").unlink(),
        error("state-damaged"),
        "state.json is gone",
    ),
    "the state naming a deleted generation": (
        name_a_deleted_generation,
        error("state-damaged"),
        "environment 7, the active one, is gone",
    ),
    "the state and the evidence lost": (
        lose_state_and_evidence,
        error("state-damaged", "unverified"),
        "environment 1 has not passed verification",
    ),
    "the record damaged": (
        lambda user: broken.truncate(user.environment(1) / "environment.json"),
        error("record-damaged"),
        "environment.json",
    ),
    "the lock damaged": (
        lambda user: broken.truncate(user.environment(1) / "pylock.toml"),
        error("record-damaged"),
        "cannot read the lock",
    ),
    "the constraints gone": (
        lambda user: (user.environment(1) / "trainready-constraints.txt").unlink(),
        error("record-damaged"),
        "has lost trainready-constraints.txt",
    ),
    "the link gone": (
        lambda user: (user.home / "current").unlink(),
        {"link-broken": "warning"},
        "current, which editors use",
    ),
    "the link pointing elsewhere": (
        point_elsewhere,
        {"link-broken": "warning"},
        "current, which editors use",
    ),
    "a stale Triton cache": (broken.stale_triton_cache, {"triton-cache-stale": "warning"}, "another Python"),
    "an unverified generation": (broken.leave_unverified, error("unverified"), "has not passed verification"),
}


def assert_named(user, stage, expected, message):
    stage(user)
    found = findings(user, status=int("error" in expected.values()))
    assert codes(found) == expected, messages(found)
    assert message in messages(found)
    assert all(each["repairable"] and each["command"].startswith("trainready ") for each in found)


@pytest.mark.parametrize("name", BREAKAGES)
def test_a_breakage_is_named(tiny_env, name):
    assert_named(tiny_env, *BREAKAGES[name])


def test_a_numpy_that_the_real_torch_cannot_use_is_named(installed):
    def replace_numpy(user):
        install(user, library("numpy", "99.0"))

    expected = error("package-changed", "import-failed")
    assert_named(installed, replace_numpy, expected, "NumPy does not work with torch")


def test_a_healthy_environment_gets_no_warning_and_nothing_heavy_is_imported(installed):
    done = installed.run("doctor", command=[sys.executable, "-X", "importtime", "-m", "trainready"])
    assert done.stdout.endswith("\nNothing is wrong: its torch suits this machine.\n")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "trainready.doctor.checks" in imported
    assert not imported & {"torch", "numpy", "httpx", "filelock", "importlib.metadata"}


def test_a_plain_doctor_starts_no_python_that_imports_torch(tiny_env):
    # This torch creates a file when it is imported, and has the size on record.
    module, mark = site(tiny_env) / "torch/__init__.py", tiny_env.folder / "imported"
    overwrite(module, "open('imported', 'w')\n".ljust(module.stat().st_size, "#"))
    assert findings(tiny_env, status=0) == []
    assert not mark.exists()


def test_nothing_installed(user):
    (found,) = findings(user)
    assert (found["code"], found["command"]) == ("not-installed", "trainready install")
    assert not user.home.exists()


def test_a_damaged_package_that_training_does_not_need_is_a_warning(tiny_env):
    install(tiny_env, library("notebook-tool", requires=["absent-library", "numpy<1"]))
    (site(tiny_env) / "notebook_tool/__init__.py").unlink()
    found = findings(tiny_env, status=0)
    assert codes(found) == {"files-missing": "warning", "dependency-conflict": "warning"}
    absent, clash = (each for each in found if each["code"] == "dependency-conflict")
    assert "absent-library" in absent["message"]
    assert (absent["command"], absent["repairable"]) == ("trainready doctor --fix", True)
    assert (clash["command"], clash["repairable"]) == ("trainready remove notebook-tool", False)


@pytest.mark.parametrize(
    ("variable", "inner", "code"),
    [
        ("PYTHONPATH", "torch/__init__.py", "packages-shadowed"),
        ("PYTHONHOME", "lib/os.py", "packages-shadowed"),
        ("LD_LIBRARY_PATH", "libtorch.so", "libraries-shadowed"),
    ],
)
def test_a_variable_that_leaks_in_is_named_and_kept_out_of_run(tiny_env, variable, inner, code):
    folder = tiny_env.folder / "leak"
    (folder / inner).parent.mkdir(parents=True)
    (folder / inner).touch()
    options = {"command": ISOLATED, variable: str(folder)}
    (found,) = findings(tiny_env, status=0, **options)
    assert (found["code"], found["severity"], found["repairable"]) == (code, "warning", False)
    assert str(folder) in found["message"]
    assert variable in found["fix"]
    script = f"import os; print(os.environ.get({variable!r}))"
    assert tiny_env.run("run", "--", "python", "-c", script, **options).stdout == "None\n"


def test_the_environments_own_folders_shadow_nothing(tiny_env):
    own = tiny_env.home / "current" / site(tiny_env).relative_to(tiny_env.environment(1))
    paths = {"PYTHONPATH": f"{own}{os.pathsep}{tiny_env.folder}", "LD_LIBRARY_PATH": str(own / "torch/lib")}
    assert findings(tiny_env, status=0, command=ISOLATED, **paths) == []


@needs_bubblewrap
def test_a_gpu_that_has_appeared_is_named_and_a_failed_repair_changes_nothing(tiny_env):
    record = broken.record(tiny_env)
    record["request"]["backend"] = None
    (tiny_env.environment(1) / "environment.json").write_text(json.dumps(record))
    command = inside(case("rx6900xt-linux-nixos"), tiny_env.folder / "machine")
    found = findings(tiny_env, command=command)
    assert codes(found)["torch-unsuited"] == "error"
    assert "it is a cpu build, and" in messages(found)
    done = tiny_env.run("doctor", "--fix", status=1, command=command)
    assert "install the best build for this machine" in done.stderr
    assert "error: no rocm build of torch is available" in done.stderr
    assert findings(tiny_env, status=0) == []
