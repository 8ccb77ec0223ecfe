"""`doctor --python`, on environments that trainready did not build."""

import subprocess
import sys

import pytest
from uv import find_uv_bin

from tests.support import indexes, prepared
from tests.support.cli import machine_file, overwrite
from tests.support.fake_machine import inside, needs_bubblewrap
from tests.support.indexes import Package
from tests.support.planning import case, plan_of

pytestmark = [pytest.mark.slow, pytest.mark.linux]


def labelled_torch(version, runtime="", requires=()):
    text = f"__version__ = '{version}'\n{runtime}\n"
    return Package("torch", version, list(requires), {"torch/__init__.py": "", "torch/version.py": text})


def environment(user, *packages, real=False):
    def uv(*arguments):
        subprocess.run([find_uv_bin(), "--quiet", *arguments], env=user.env, cwd=user.folder, check=True)

    uv("venv", "--python", sys.executable, "theirs")
    if real:
        uv("pip", "install", "--python", "theirs", "--preview-features", "pylock", "-r", prepared.VENV_LOCK)
    for package in packages:  # one at a time, as they came over the months
        path = package.write(user.folder / "history")
        uv("pip", "install", "--python", "theirs", "--no-deps", "--no-index", path)
    return user.folder / "theirs"


def versions(venv):
    return dict(path.stem.split("-") for path in venv.glob("lib/*/site-packages/*.dist-info"))


def errors(document):
    return {each["code"]: each["message"] for each in document["findings"] if each["severity"] == "error"}


@pytest.mark.parametrize(
    ("machine", "version", "runtime", "fault"),
    [
        ("h100-linux-driver-580", "2.14.1+cu130", "cuda = '13.0'", None),
        ("h100-linux-driver-580", "2.14.1+cpu", "", "it is a cpu build"),
        ("gtx-1060-linux-cuda13-driver", "2.14.1+cu130", "cuda = '13.0'", "it has no code for sm_61"),
        ("tesla-t4-notebook-container-driver-550", "2.14.1+cu130", "cuda = '13.0'", "it needs driver 580"),
        ("rx6900xt-linux-nixos", "2.14.1+cu130", "cuda = '13.0'", "needs one for rocm"),
        ("rx6900xt-linux-nixos", "2.14.0+rocm10.1.0", "hip = '7.16'", "it lacks amd-torch-device-gfx1030"),
        ("cpu-vm-virtual-display-with-toolkit", "2.14.1+cu130", "cuda = '13.0'", None),
    ],
)
def test_it_says_whether_that_torch_suits_the_machine(user, machine, version, runtime, fault):
    venv = environment(user, labelled_torch(version, runtime))
    found = errors(
        user.json("doctor", "--python", venv, "--machine", machine_file(machine), status=int(bool(fault)))
    )
    assert fault in found["torch-unsuited"] if fault else not found
    assert not user.home.exists()


@needs_bubblewrap
def test_a_cuda_torch_on_a_radeon_is_replaced_with_consent_and_the_pins_hold(user):
    ladder = plan_of(case("rx6900xt-linux-nixos")).candidates
    pinned = next(each for each in ladder if each.torch == "2.13.0")
    for candidate in (ladder[0], pinned):
        packages = indexes.vendor_packages(candidate)
        packages[0].files = labelled_torch(candidate.version, "hip = '7.15'").files
        packages.append(
            Package(
                "torchvision",
                f"0.28.0+{candidate.label}",
                [f"torch=={candidate.torch}"],
                {"torchvision/__init__.py": ""},
            )
        )
        indexes.publish(indexes.index_of(user.folder / "mirror", candidate), packages)
    user.env["PIP_INDEX_URL"] = indexes.publish(
        user.folder / "default", indexes.common_packages(pinned)
    ).as_uri()
    venv = environment(
        user,
        labelled_torch("2.13.0+cu130", "cuda = '13.0'", ["nvidia-nccl-cu13", "triton"]),
        Package("nvidia-nccl-cu13", "2.0"),
        Package("triton", "3.7.1", files={"triton/__init__.py": ""}),
        Package("torchvision", "0.28.0+cu130", ["torch==2.13.0"]),
        Package("comfy", "1.0", ["torch<2.14"]),
        Package("sympy", "1.13"),
    )
    before, command = versions(venv), inside(case("rx6900xt-linux-nixos"), user.folder / "machine")

    done = user.run("doctor", "--python", venv, "--fix", command=command, status=2)
    assert "The repair will:\n  - replace torch" in done.stderr
    assert versions(venv) == before

    user.json("doctor", "--python", venv, "--fix", "--yes", command=command)
    after = versions(venv)
    assert (after["torch"], after["torchvision"]) == (pinned.version, f"0.28.0+{pinned.label}")
    assert (after["comfy"], after["sympy"]) == ("1.0", "1.13")
    assert "amd_torch_device_gfx1030" in after
    assert "nvidia_nccl_cu13" not in after
    assert user.json("doctor", "--python", venv, "--fix", command=command)["repaired"] == []


def test_a_real_environment_is_mended_and_then_fine_tunes(user, offline_settings):
    user.env |= offline_settings
    mismatched = Package(
        "flash-attn", "2.8.3+cu12torch2.4", files={"flash_attn/__init__.py": "raise OSError"}
    )
    venv = environment(user, mismatched, Package("mine", "1.0"), real=True)
    next(venv.glob("lib/*/site-packages/safetensors/__init__.py")).unlink()
    assert errors(user.json("doctor", "--python", venv, status=1)).keys() == {
        "files-missing",
        "extension-mismatch",
    }

    done = user.run("doctor", "--python", venv, "--fix", "--yes", UV_CACHE_DIR=None)
    assert "Verifying with a smoke fine-tune" in done.stderr
    assert "Repaired 2. Nothing is wrong" in done.stdout
    assert "mine" in versions(venv)
    assert not any("trainready" in name for name in versions(venv))


def test_the_owners_edit_of_a_data_file_is_not_undone(user):
    venv = environment(
        user, labelled_torch("2.14.1+cpu"), Package("certifi", "1.0", files={"certifi/cacert.pem": "a"})
    )
    (record,) = venv.glob("lib/*/site-packages/certifi-*/RECORD")
    overwrite(record, "certifi/cacert.pem,sha256=x,7\n")
    found = user.json(
        "doctor", "--python", venv, "--machine", machine_file("cpu-vm-virtual-display-with-toolkit")
    )
    assert [
        (each["severity"], each["repairable"])
        for each in found["findings"]
        if each["code"] == "files-changed"
    ] == [("info", False)]


def test_an_environment_whose_python_is_gone_is_named(user):
    venv = environment(user)
    (venv / "bin/python").unlink()
    (venv / "bin/python").symlink_to(user.folder / "removed")
    assert "is gone" in errors(user.json("doctor", "--python", venv, status=1))["python-missing"]


def test_the_systems_own_python_is_never_changed(user):
    done = user.run("doctor", "--python", sys._base_executable, "--fix", "--yes", status=1, PIP_NO_INDEX="1")
    assert "trainready does not change it" in done.stderr
