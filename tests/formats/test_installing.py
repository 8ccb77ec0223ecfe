"""What is written installs the planned build, with real uv, from stand-ins for the indexes."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import tomli
from msgspec.structs import replace
from uv import find_uv_bin

from tests.support import amd_index, indexes
from trainready.env.inspect import contents
from trainready.packages.formats import render

pytestmark = [pytest.mark.slow, pytest.mark.linux]

PYTHON = "{}.{}".format(*sys.version_info)
FAMILIES = {
    "rocm": "rx7900xtx-rx9070xt-linux-mixed",
    "cuda": "h100-linux-driver-580",
    "xpu": "arc-b580-linux",
    "cpu": "cpu-vm-virtual-display-with-toolkit",
}


def planned(world, name, **request):
    """For the Python that runs the tests, the only one that is sure to be here."""
    plan = world.plan(name, **request)
    return replace(plan, candidates=(replace(plan.candidates[0], pythons=(PYTHON,)),))


def publish_tested(world, candidate):
    for name, version in candidate.tested[PYTHON].items():
        if not (world.default / "files" / (package := indexes.Package(name, version)).filename).exists():
            indexes.publish(world.default, [package], hashes=True, metadata=True)


def shell(world, project, command):
    folder = world.folder / "project"
    folder.mkdir(exist_ok=True)
    (folder / "pyproject.toml").write_text(project.replace('url = "https://', f'url = "{world.vendors.url}/'))
    env = world.user.env | {
        "PATH": f"{Path(find_uv_bin()).parent}:/usr/bin:/bin",
        "UV_DEFAULT_INDEX": world.index.url,
        "UV_CACHE_DIR": str(world.folder / "cache"),
        "UV_PYTHON": sys.executable,
    }
    return subprocess.run(
        ["sh", "-c", command], cwd=folder, env=env, capture_output=True, text=True, check=False
    )


def install(world, project, command="uv lock && uv sync --locked"):
    done = shell(world, project, command)
    assert done.returncode == 0, done.stderr
    return contents.site_packages(world.folder / "project/.venv")


@pytest.mark.parametrize("backend", FAMILIES)
def test_a_locked_project_installs_the_lock_though_newer_versions_appear(world, backend):
    plan = planned(world, FAMILIES[backend])
    world.stock(candidate := plan.candidates[0])
    lock = world.lock(candidate)
    indexes.publish(world.default, [indexes.Package("sympy", "2.0"), indexes.Package("peft", "0.99")])

    site = install(world, render("pyproject", plan, lock))

    assert candidate.backend == backend
    assert contents.installed_versions(site) == lock.versions
    assert lock.versions["torch"] == candidate.version
    assert not candidate.own_packages or not list(site.glob("placeholder_*"))


@pytest.mark.parametrize("backend", FAMILIES)
def test_without_a_lock_it_still_takes_the_vendors_packages(world, backend):
    plan = planned(world, FAMILIES[backend])
    world.stock(candidate := plan.candidates[0])
    publish_tested(world, candidate)

    site = install(world, render("pyproject", plan, None))

    assert contents.installed_versions(site) == world.lock(candidate).versions | (
        {"sympy": "1.13"} if candidate.own_packages else {}  # the vendor's copy, old but enough
    )
    assert not candidate.own_packages or not list(site.glob("placeholder_*"))


def test_a_lock_from_the_default_index_names_no_vendor(world):
    plan = planned(world, FAMILIES["cuda"])
    candidate = plan.candidates[0]
    plain = indexes.torch(candidate.torch, backend="cuda")
    indexes.publish(world.default, [plain, indexes.torch("99.0"), *indexes.common_packages(candidate)])

    project = render("pyproject", plan, world.lock(candidate))

    assert candidate.index not in project
    assert contents.installed_versions(install(world, project))["torch"] == candidate.torch


def test_a_torch_without_this_gpus_code_does_not_resolve(world):
    plan = planned(world, "strix-halo-linux-small-carveout")
    world.stock(plan.candidates[0], amd_index.packages(plan.candidates[0], devices=["gfx1100"]))

    done = shell(world, render("pyproject", plan, None), "uv lock")

    assert done.returncode != 0
    assert "amd-torch-device-gfx1151" in done.stderr


def test_without_a_lock_amds_torchvision_is_still_the_one_for_its_torch(world):
    plan = planned(world, "strix-halo-linux-small-carveout", torch="2.13.0+rocm10.0.0")
    world.stock(candidate := plan.candidates[0])
    publish_tested(world, candidate)
    amd_index.publish(indexes.index_of(world.mirror, candidate), amd_index.siblings(candidate))
    indexes.publish(world.default, [indexes.Package("vision-tool", "1.0", ["torchvision"])])

    site = install(world, render("pyproject", plan, None), "uv add vision-tool")

    versions = contents.installed_versions(site)
    assert versions["torchvision"] == versions["amd-torchvision-device-gfx1151"] == "0.28.0+rocm10.0.0"


def test_a_project_for_windows_locks_here_without_linuxs_triton(world):
    plan = planned(world, "strix-halo-windows-adrenalin-only")
    world.stock(plan.candidates[0])
    publish_tested(world, plan.candidates[0])

    done = shell(world, render("pyproject", plan, None), "uv lock")

    assert done.returncode == 0, done.stderr
    locked = tomli.loads((world.folder / "project/uv.lock").read_text())["package"]
    names = {package["name"] for package in locked}
    assert {"triton-windows", "rocm-sdk-device-gfx1151"} <= names
    assert "triton" not in names


@pytest.mark.parametrize("name", [*FAMILIES.values(), "strix-halo-wsl-librocdxg"])
def test_the_dockerfiles_install_lines_run(world, name):
    plan = planned(world, name)
    world.stock(candidate := plan.candidates[0])
    lock = world.lock(candidate)
    project, rest = render("dockerfile", plan, lock).partition(" pyproject.toml\n")[2].split("\nPROJECT\n")

    site = install(world, project, " && ".join(re.findall(r"(?m)^RUN (.*)", rest)))

    assert contents.installed_versions(site) == lock.versions
    assert [link.read_text() for link in site.glob("*/lib/librocdxg.so")] == ["bridge"] * ("wsl" in name)
