"""Locks and bundles for recorded machines, from stand-ins for the indexes."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
from urllib.parse import unquote

import pytest
import tomli
from uv import find_uv_bin

from tests.bundle.parts import files_in, write_sums
from tests.support.cli import machine_file
from tests.support.planning import case, manifests, plan_of
from trainready.bundle import create, selection
from trainready.bundle.compatibility import plan_for_bundle
from trainready.bundle.import_wheels import import_wheels, offline_context
from trainready.bundle.reading import opened
from trainready.core.errors import NoPlan, TrainreadyError
from trainready.core.reporter import Reporter
from trainready.env.build.context import InstallContext

pytestmark = pytest.mark.slow

LINUX = "strix-halo-linux-no-rocm-default-gtt"
WINDOWS = "strix-halo-windows-adrenalin-only"
OWN_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


def test_a_lock_has_every_hash_and_plain_uv_installs_it(world, stocked):
    candidate = stocked("rtx-5080-wsl")
    said = world.user.json("lock", "--machine", machine_file("rtx-5080-wsl"), "--python", OWN_PYTHON)
    assert (said["torch_version"], said["environment"]) == (candidate.version, None)
    packages = tomli.loads((world.folder / "pylock.toml").read_text())["packages"]
    assert {each["name"]: each["version"] for each in packages} == said["packages"]
    assert all(len(each["wheels"][0]["hashes"]["sha256"]) == 64 for each in packages)
    for words in (["venv", "--python", sys.executable], ["pip", "sync", "--python", ".venv", "pylock.toml"]):
        world.user.run("--no-cache", *words, command=[find_uv_bin()])
    assert list(world.folder.glob(f".venv/lib/*/site-packages/torch-{candidate.version}.dist-info"))


def test_a_lock_overwrites_only_a_lock_of_ours(world, stocked):
    stocked(LINUX)
    (theirs := world.folder / "pylock.toml").write_text('created-by = "uv"')
    arguments = ("lock", "--machine", machine_file(LINUX))
    assert "--yes" in world.user.run(*arguments, status=2).stderr
    assert theirs.read_text() == 'created-by = "uv"'
    world.user.run(*arguments, "--yes")
    assert "Locked" in world.user.run(*arguments).stdout


def test_a_bundle_for_windows_has_its_uv_its_python_and_no_login(world, stocked):
    candidate = stocked(WINDOWS)
    context = InstallContext(world.home, world.planned.machine, Reporter())
    archive = unquote(context.pythons.archive_url(candidate.pythons[0]).removeprefix(world.vendors.url))
    assert "x86_64-pc-windows-msvc" in archive
    (python := world.mirror / archive[1:]).parent.mkdir(parents=True)
    python.write_text("a Python")
    login = "://someone:s3cret@"
    world.set(
        TRAINREADY_MIRROR=world.vendors.url.replace("://", login),
        PIP_INDEX_URL=world.index.url.replace("://", login),
    )

    said = world.user.json("bundle", "out", "--machine", machine_file(WINDOWS))
    files = files_in(folder := world.folder / "out")
    assert (said["platform"], said["gpus"], said["python_included"]) == ("windows-x86_64", ["gfx1151"], True)
    assert json.loads(files["bundle.json"].read_text()).items() <= said.items()
    assert files["bin/uv.exe"].read_text() == "win_amd64"
    assert files[f"python/{python.parent.name}/{python.name}"].read_text() == "a Python"
    assert {"install.sh", "install.ps1"} <= files.keys()
    wheels = {name.removeprefix("wheels/").partition("-")[0] for name in files if name.startswith("wheels/")}
    assert {"trainready", "msgspec", "torch", "amd_torch_device_gfx1151", "rocm", "setuptools"} <= wheels
    assert not {"amdsmi", "triton", "amd_torch_device_gfx1100"} & wheels
    checked = subprocess.check_output(["sha256sum", "-c", "SHA256SUMS"], cwd=folder, text=True)
    assert {line.removesuffix(": OK") for line in checked.splitlines()} == files.keys() - {"SHA256SUMS"}
    assert "url" not in files["pylock.toml"].read_text()
    assert not any(b"s3cret" in path.read_bytes() for path in files.values())

    refusal = world.user.run("install", "--from", "out", "--backend", "cpu", status=3).stderr
    assert "it is for windows-x86_64" in refusal
    assert "exists already" in world.user.run("bundle", "out", "--for", "gfx1151-windows", status=2).stderr


@pytest.mark.parametrize("name", ["out.tar", "out.tar.gz", "out.zip"])
def test_an_archive_serves_its_own_gpu_and_no_other(world, stocked, name):
    candidate = stocked(LINUX)
    done = world.user.run("bundle", "--output", name, "--machine", machine_file(LINUX))
    assert f"the target must have Python {OWN_PYTHON} installed" in done.stderr
    asked = len(world.index.requests), len(world.vendors.requests)
    with opened(world.folder / name, world.home) as bundle:
        assert [each.version for each in plan_for_bundle(world.planned, bundle, manifests()).candidates] == [
            candidate.version
        ]
        for other, request, reason in [
            ("rx9070xt-linux-bazzite-no-rocm-version", {}, "lacks amd-torch-device-gfx1201"),
            ("h100-linux-driver-580", {}, "it is a rocm build, and the plan here is for cuda"),
            (LINUX, {"torch": "2.11"}, "`--torch 2.11` was asked for"),
        ]:
            with pytest.raises(NoPlan, match=reason):
                plan_for_bundle(plan_of(case(other), **request), bundle, manifests())
        shutil.rmtree(world.home.wheelhouse)
        lock = import_wheels(offline_context(world.home, world.planned.machine, Reporter(), bundle), bundle)
    # AMD's source distribution too, so that no repair has to build it.
    assert {file.filename for file in lock.files} == {
        path.name for path in world.home.wheelhouse.glob("*.whl")
    }
    assert lock.versions == bundle.lock.versions
    assert asked == (len(world.index.requests), len(world.vendors.requests))
    assert not bundle.folder.exists()


@pytest.mark.linux
def test_the_script_has_uv_take_its_python_from_the_bundle(world, stocked):
    minor = next(
        each for each in stocked(LINUX).pythons if not shutil.which(f"python{each}", path=os.defpath)
    )
    url = InstallContext(world.home, world.planned.machine, Reporter()).pythons.archive_url(minor)
    (python := world.mirror / unquote(url.removeprefix(world.vendors.url))[1:]).parent.mkdir(parents=True)
    tarfile.open(python, "w:gz").close()
    world.user.run("bundle", "out", "--machine", machine_file(LINUX), "--python", minor)
    shutil.copy(find_uv_bin(), world.folder / "out/bin/uv")
    write_sums(world.folder / "out")
    done = world.user.run(
        "out/install.sh", command=["dash"], status=1, PATH=os.defpath, UV_PYTHON_DOWNLOADS=None
    )
    # uv has found and read it, and knows that it is not the real one.
    assert hashlib.sha256(python.read_bytes()).hexdigest() in done.stderr
    assert f"no Python {minor} is installed" in done.stderr


def test_a_source_build_is_said_to_be_left_out(world, stocked):
    stocked("h100-linux-driver-580", extras=("flash-attn",))
    machine = machine_file("h100-linux-driver-580")
    done = world.user.run("bundle", "--machine", machine, "--with", "flash-attn")
    assert "the bundle does not include flash-attn" in done.stderr
    with opened(world.folder / "trainready-bundle", world.home) as bundle:
        assert bundle.label.not_included == ("flash-attn",)
        with pytest.raises(NoPlan, match="it lacks flash-attn"):
            plan_for_bundle(world.planned, bundle, manifests())


def test_a_failed_download_leaves_nothing(world, stocked):
    stocked(LINUX)
    next((world.default / "files").glob("rich-*.whl")).write_text("damaged")
    done = world.user.run("bundle", "place/out", "--machine", machine_file(LINUX), status=1)
    assert "arrived with the wrong hash" in done.stderr
    assert not list(world.folder.glob("place/*"))


def test_room_is_checked_before_the_downloads(world, stocked, monkeypatch):
    stocked(LINUX)
    context = InstallContext(world.home, world.planned.machine, Reporter())
    chosen = selection.of_plan(context, world.planned, manifests(), live=False, python=None)
    before, usage = files_in(world.home.wheelhouse), shutil.disk_usage(world.folder)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=10**6))
    with pytest.raises(TrainreadyError, match="not enough disk space"):
        create.make(context, chosen, world.folder / "out")
    assert files_in(world.home.wheelhouse) == before
