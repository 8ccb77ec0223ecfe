"""A real environment, bundled and then installed where there is no network."""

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


def test_from_an_environment_to_a_repair_with_no_network(quick, tmp_path):
    wheels = tmp_path / "more"
    indexes.Package("helper", "1.0", files={"helper.py": ""}).write(wheels)
    indexes.Package("mine", "1.0", ['helper; extra == "all"'], {"mine.py": "import helper"}).write(wheels)
    by_path = indexes.Package("private", "1.0", files={"private.py": ""}).write(tmp_path / "elsewhere")
    quick.env["PIP_FIND_LINKS"] += f" {wheels}"
    quick.run("add", "mine[all]", by_path)
    indexes.Package("helper", "2.0").write(wheels)
    locked = quick.json("lock")
    expected = lockfile.read(quick.environment() / "pylock.toml").versions
    assert locked["packages"] == expected | {"mine": "1.0", "helper": "1.0", "private": "1.0"}
    assert all(file.sha256 for file in lockfile.read(tmp_path / "pylock.toml").files)
    publish_as_prebuilt(quick)
    made = quick.json("bundle", "carried.tar", PIP_NO_INDEX=None)  # the manager's own packages
    assert (made["packages"], made["environment"]) == (locked["packages"], quick.active())

    user = User.new(tmp_path / "far away")
    (tools := user.folder / "tools").mkdir()
    (tools / "python3").symlink_to(Path(sys.executable).resolve())
    user.env |= {"PATH": f"{tools}:/usr/bin:/bin", "HOME": str(user.folder), "TRAINREADY_MIRROR": None}
    overlay = {"TRAINREADY_MANIFESTS": str(quick.home / "manifests")}
    user.env |= overlay | {"LD_LIBRARY_PATH": quick.env["LD_LIBRARY_PATH"]}
    shutil.unpack_archive(
        tmp_path / "carried.tar", user.folder, **({"filter": "data"} if sys.version_info >= (3, 12) else {})
    )
    script, command = without_network("dash"), without_network(user.folder / "bin/trainready")
    with lending_bytecode(prepared.SITE, user.home):
        assert "Verified in" in user.run("carried/install.sh", "--backend", "cpu", command=script).stdout
    again = user.run("carried/install.sh", "--from", tmp_path / "carried.tar", command=script)
    assert "is up to date" in again.stdout
    said = user.json("install", "--from", tmp_path / "carried.tar", command=command)
    assert (said["changed"], said["llama_cpp"]["origin"]) == (False, "prebuilt")

    # The installed manager makes of itself the wheel that it came from.
    (manager,) = user.home.glob("managers/*")
    source = "import pathlib, trainready.bundle.manager_wheel as m; print(m.write_wheel(pathlib.Path()))"
    wheel = user.run("-c", source, command=[str(manager / "bin/python")]).stdout.strip()
    assert (user.folder / wheel).read_bytes() == (user.folder / "carried/wheels" / wheel).read_bytes()
    assert "trainready/_scripts/install.ps1" in zipfile.ZipFile(user.folder / wheel).namelist()

    for path in (user.folder / "carried", user.home / "uv-cache", wheels, by_path.parent):
        shutil.rmtree(path)
    (tmp_path / "carried.tar").unlink()
    site = user.site_packages(1)
    (site / "torch/nn/functional.py").unlink()
    (site / "helper.py").unlink()
    user.run("doctor", command=command, status=1)
    with lending_bytecode(prepared.SITE, user.home):
        user.run("doctor", "--fix", "--yes", command=command)
    user.run("run", "--", "python", "-c", "import mine, private, torch.nn.functional", command=command)
    assert user.active() == 2
    shutil.rmtree(user.home)
