"""`doctor --fix`. Breakages that are independent of each other share a repair."""

import json
import os
import platform
import shutil
import sys

import pytest

from ci.loopback import serve
from tests.doctor import breakages as broken
from tests.doctor.breakages import codes, findings, install, messages, uv
from tests.support.cli import overwrite
from tests.support.tiny_stack import library
from trainready.env.inspect.contents import installed_versions
from trainready_runtime import startup

pytestmark = pytest.mark.slow


def fix(user, *arguments, rollback_to=None):
    """Repairs, and checks what every repair promises. Returns stderr, and the codes of what was repaired."""
    done = user.run("doctor", "--fix", "--json", *arguments)
    document = json.loads(done.stdout)
    assert [each for each in document["findings"] if each["severity"] != "info"] == []
    assert "The repair will:" in done.stderr
    *earlier, number = (each["number"] for each in user.json("list")["environments"] if each["verified"])
    assert earlier == ([rollback_to] if rollback_to else [])
    evidence = user.environment(number) / "evidence.json"
    assert json.loads(evidence.read_text())["passed"]
    assert (user.home / "current").resolve() == evidence.parent.resolve()
    again = user.json("doctor", "--fix")
    assert (again["repaired"], again["environment"]) == ([], str(evidence.parent))
    if rollback_to:
        assert [user.json("rollback")["number"] for _ in range(2)] == [rollback_to, number]
    else:
        assert "no earlier environment" in user.run("rollback", status=1).stderr
    return done.stderr, set(codes(document["repaired"]))


def python(user, script):
    return user.run("run", "--", "python", "-c", script).stdout.strip()


def test_what_pip_did_is_undone_and_what_the_user_added_stays(installed):
    versions = broken.record(installed)["installed"]
    broken.pip_install(installed, library("by-pip", requires=["its-helper"]), library("its-helper"))
    broken.torch_with_its_dependencies(installed)
    install(installed, broken.torchvision_for_another_torch(), broken.second_triton(), broken.nccl(13))
    install(installed, library("numpy", "99.0"), library("transformers", "3.0"))
    uv(installed, "uninstall", "safetensors")
    shutil.rmtree(installed.folder / "wheels")

    refused = installed.run("doctor", "--fix", status=2).stderr
    assert "leave out nvidia-nccl-cu13, torchvision and triton-rocm" in refused
    assert "hint: trainready doctor --fix --yes" in refused
    assert installed.active() == 1

    lease = startup.hold(str(installed.environment(1)))  # as a notebook that is still open does
    _, repaired = fix(installed, "--yes")
    os.close(lease)
    (installed.home / "state.json").rename(installed.folder / "state.json")  # nor when it is worked out anew
    assert "no earlier environment" in installed.run("rollback", status=1).stderr
    (installed.folder / "state.json").rename(installed.home / "state.json")
    assert "environment 1 is not known to work" in installed.run("rollback", 1, status=1).stderr
    assert repaired == {
        *("torch-replaced", "extension-mismatch", "triton-conflict", "runtime-conflict"),
        *("package-changed", "package-missing"),
    }
    assert installed_versions(installed.site_packages()) == versions | {"by-pip": "1.0", "its-helper": "1.0"}
    assert python(installed, "import by_pip, its_helper; print(by_pip.VALUE)") == "1"


def test_damage_that_reached_the_cache_and_the_wheelhouse_does_not_come_back(tiny_env):
    own, cut, lost, added = (library(name) for name in ("own", "cut", "lost", "added"))
    wheelhouse = tiny_env.home / "wheelhouse"
    tiny_env.env["PIP_FIND_LINKS"] += f" {tiny_env.folder / 'wheels'}"
    tiny_env.env["UV_LINK_MODE"] = "hardlink"
    broken.wheels(tiny_env, own, cut, lost, added)
    with serve(tiny_env.folder / "wheels") as server:
        for package in (own, cut, lost):
            broken.add_to_lock(tiny_env, package, f"{server.url}/{package.filename}")
        tiny_env.run("add", added.name)
        site = tiny_env.site_packages()
        for package in (own, added):
            broken.corrupt_in_place(site / package.name / "__init__.py")
        (wheelhouse / cut.filename).write_bytes(cut.wheel()[:50])
        (wheelhouse / lost.filename).unlink()
        install(tiny_env, broken.broken_flash_attn())

        _, repaired = fix(tiny_env, "--deep", "--yes", rollback_to=1)  # made before those packages came
    assert repaired == {"files-changed", "extension-mismatch"}
    modules = ", ".join(package.name for package in (own, cut, lost, added))
    assert python(tiny_env, f"import {modules}; print(sum(each.VALUE for each in ({modules})))") == "4"
    assert not (tiny_env.site_packages() / "flash_attn").exists()


def test_an_earlier_environment_with_the_same_altered_file_is_not_kept_for_rollback(tiny_env):
    shared = library("shared")
    install(tiny_env, shared)
    tiny_env.run("add", *broken.wheels(tiny_env, library("later")))
    (tiny_env.site_packages() / shared.name / "__init__.py").write_text("")
    assert (tiny_env.site_packages(1) / shared.name / "__init__.py").read_text() == ""
    _, repaired = fix(tiny_env)
    assert repaired == {"files-changed"}
    assert python(tiny_env, f"import {shared.name} as it; print(it.VALUE)") == "1"


def test_a_ruined_environment_whose_lock_names_a_lost_wheel_is_planned_anew(tiny_env):
    gone = library("gone")
    install(tiny_env, library("by-uv"), gone)
    broken.add_to_lock(tiny_env, gone, (tiny_env.folder / "wheels" / gone.filename).as_uri())
    uv(tiny_env, "uninstall", "torch")
    shutil.rmtree(tiny_env.folder / "wheels")
    site = tiny_env.site_packages()
    (site / "transformers/__init__.py").unlink()
    overwrite(site / "peft/__init__.py", "")
    broken.lose_python(tiny_env)
    (tiny_env.environment(1) / "pyvenv.cfg").unlink()
    (tiny_env.home / "state.json").write_text('{"format": 1, "active": 7}')

    said, repaired = fix(tiny_env)
    assert repaired == {"torch-replaced", "files-missing", "files-changed", "python-missing", "state-damaged"}
    assert f"{gone.filename} is gone); planning again" in said
    assert not tiny_env.environment(1).exists()
    assert python(tiny_env, "import by_uv; print(by_uv.VALUE)") == "1"


def test_with_every_record_lost_the_added_packages_still_survive(tiny_env):
    tag = "cp{}{}-cp{}{}-linux_{}".format(*sys.version_info[:2] * 2, platform.machine())
    install(tiny_env, library("compiled", tag=tag))
    shutil.rmtree(tiny_env.folder / "wheels")
    broken.truncate(tiny_env.environment(1) / "environment.json")
    broken.truncate(tiny_env.environment(1) / "pylock.toml")
    (tiny_env.home / "state.json").unlink()
    (tiny_env.home / "current").unlink()

    _, repaired = fix(tiny_env)
    assert repaired == {"record-damaged", "state-damaged"}
    assert python(tiny_env, "import compiled; print(compiled.VALUE)") == "1"


def test_what_an_added_package_lacks_is_installed(tiny_env):
    install(tiny_env, library("notebook-tool", requires=["its-library"]))
    broken.wheels(tiny_env, library("its-library"))
    tiny_env.env["PIP_FIND_LINKS"] += f" {tiny_env.folder / 'wheels'}"
    _, repaired = fix(tiny_env)
    assert repaired == {"dependency-conflict"}
    assert python(tiny_env, "import notebook_tool, its_library; print(its_library.VALUE)") == "1"


def test_the_state_and_the_cache_are_repaired_in_place(tiny_env):
    module = broken.stale_triton_cache(tiny_env)
    (tiny_env.home / "state.json").write_text("{")
    (tiny_env.home / "current").unlink()
    _, repaired = fix(tiny_env)
    assert repaired == {"state-damaged", "triton-cache-stale"}
    assert tiny_env.active() == 1
    assert not module.exists()


def test_an_unverified_generation_is_verified_and_activated(tiny_env):
    broken.leave_unverified(tiny_env)
    _, repaired = fix(tiny_env)
    assert (repaired, tiny_env.active()) == ({"unverified"}, 1)


def test_only_deep_sees_damage_at_the_same_size(tiny_env):
    module = tiny_env.site_packages() / "numpy/__init__.py"
    overwrite(module, "1 / 0\n".ljust(module.stat().st_size, "#"))
    assert findings(tiny_env, status=0) == []
    found = findings(tiny_env, "--deep")
    assert codes(found) == {"files-changed": "error", "import-failed": "error"}
    assert "numpy has 1 altered file: numpy/__init__.py" in messages(found)
    assert "NumPy does not work with torch" in messages(found)
    assert {each["command"] for each in found} == {"trainready doctor --deep --fix"}


def test_deep_verifies_an_intact_environment_again(tiny_env):
    evidence = tiny_env.environment(1) / "evidence.json"
    failure = {"passed": False, "blame": "build", "cause": "the loss did not fall"}
    evidence.write_text(json.dumps(json.loads(evidence.read_text()) | failure))
    assert codes(findings(tiny_env)) == {"verification-failed": "error"}
    assert findings(tiny_env, "--deep", status=0) == []
    assert json.loads(evidence.read_text())["passed"]
