"""An environment is bundled, and then installed where there is no network."""

import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from tests.bundle.parts import without_network
from tests.support import indexes, prepared
from tests.support.bytecode import lending_bytecode
from tests.support.cli import User
from tests.support.fake_machine import needs_bubblewrap
from tests.support.llama import publish_as_prebuilt
from trainready.packages.lock import lockfile

pytestmark = [pytest.mark.slow, pytest.mark.linux, needs_bubblewrap]

SCRIPT = without_network("dash")


def air_gapped_user(folder):
    """Returns a user who has only a Python, and whose commands reach no network."""
    user = User.new(folder)
    tools = folder / "tools"
    tools.mkdir()
    (tools / "python3").symlink_to(Path(sys.executable).resolve())
    user.env |= {"PATH": f"{tools}:/usr/bin:/bin", "HOME": str(folder), "TRAINREADY_MIRROR": None}
    user.command = without_network(folder / "bin/trainready")
    return user


def test_a_real_environment_and_llama_cpp_are_verified_with_no_network(installed, tmp_path):
    publish_as_prebuilt(installed)
    installed.run("bundle", "carried", PIP_NO_INDEX=None)  # the index has the manager's own packages

    user = air_gapped_user(tmp_path / "far away")
    user.env["TRAINREADY_MANIFESTS"] = str(installed.home / "manifests")
    user.env["LD_LIBRARY_PATH"] = installed.env["LD_LIBRARY_PATH"]
    with lending_bytecode(prepared.SITE, user.home):
        done = user.run(tmp_path / "carried/install.sh", "--backend", "cpu", command=SCRIPT)
    assert "Verified in" in done.stdout
    again = user.json("install", "--from", tmp_path / "carried")
    assert (again["changed"], again["llama_cpp"]["origin"]) == (False, "prebuilt")
    for folder in (user.home, tmp_path / "carried"):
        shutil.rmtree(folder)  # gigabytes, which pytest would keep


def test_added_packages_travel_in_an_archive_and_are_repaired_without_it(tiny_env, tmp_path):
    wheels = tmp_path / "more"
    indexes.Package("helper", "1.0", files={"helper.py": ""}).write(wheels)
    indexes.Package("mine", "1.0", ['helper; extra == "all"'], {"mine.py": "import helper"}).write(wheels)
    by_path = indexes.Package("private", "1.0", files={"private.py": ""}).write(tmp_path / "elsewhere")
    tiny_env.env["PIP_FIND_LINKS"] += f" {wheels}"
    tiny_env.run("add", "mine[all]", by_path)
    indexes.Package("helper", "2.0").write(wheels)
    locked = tiny_env.json("lock")
    expected = lockfile.read(tiny_env.environment() / "pylock.toml").versions
    assert locked["packages"] == expected | {"mine": "1.0", "helper": "1.0", "private": "1.0"}
    assert all(file.sha256 for file in lockfile.read(tmp_path / "pylock.toml").files)
    archive = tmp_path / "carried.tar"
    made = tiny_env.json("bundle", archive, PIP_NO_INDEX=None)
    assert (made["packages"], made["environment"]) == (locked["packages"], tiny_env.active())

    user = air_gapped_user(tmp_path / "far away")
    user.run("-xf", archive, command=["tar"])
    assert "Verified in" in user.run("carried/install.sh", "--backend", "cpu", command=SCRIPT).stdout
    assert "is up to date" in user.run("carried/install.sh", "--from", archive, command=SCRIPT).stdout
    assert user.json("install", "--from", archive)["changed"] is False

    # The installed manager can write the very wheel that it came from.
    (manager,) = user.home.glob("managers/*")
    source = "import pathlib, trainready.bundle.manager_wheel as m; print(m.write_wheel(pathlib.Path()))"
    wheel = user.run("-c", source, command=[str(manager / "bin/python")]).stdout.strip()
    assert (user.folder / wheel).read_bytes() == (user.folder / "carried/wheels" / wheel).read_bytes()
    assert "trainready/_scripts/install.ps1" in zipfile.ZipFile(user.folder / wheel).namelist()

    for path in (user.folder / "carried", user.home / "uv-cache", wheels, by_path.parent):
        shutil.rmtree(path)
    archive.unlink()
    (user.site_packages() / "torch/version.py").unlink()
    (user.site_packages() / "helper.py").unlink()
    user.run("doctor", status=1)
    user.run("doctor", "--fix", "--yes")
    user.run("run", "--", "python", "-c", "import mine, private, torch")
    assert user.active() == 2
