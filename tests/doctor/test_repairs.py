"""`doctor --fix` on real environments. Independent breakages share a repair, since each takes a while."""

import json
import os
import platform
import shutil
import sys
import uuid

import pytest

from ci.loopback import serve
from tests.doctor import breakages as broken
from tests.doctor.breakages import codes, findings, install, messages, tiny, uv
from tests.support.cli import overwrite
from trainready.env.inspect.contents import installed_versions
from trainready_runtime import startup

pytestmark = pytest.mark.slow


def fix(user, *arguments, way_back=None):
    """Repairs, and holds what every repair promises. Returns what was said, and the codes of the mended."""
    done = user.run("doctor", "--fix", "--json", *arguments)
    document = json.loads(done.stdout)
    assert [each for each in document["findings"] if each["severity"] != "info"] == []
    assert "The repair will:" in done.stderr
    *earlier, number = (each["number"] for each in user.json("list")["environments"] if each["verified"])
    assert earlier == ([way_back] if way_back else [])
    proof = user.environment(number) / "evidence.json"
    assert json.loads(proof.read_text())["passed"]
    assert (user.home / "current").resolve() == proof.parent.resolve()
    again = user.json("doctor", "--fix")
    assert (again["repaired"], again["environment"]) == ([], str(proof.parent))
    if way_back:
        assert [user.json("rollback")["number"] for _ in range(2)] == [way_back, number]
    else:
        assert "no earlier environment" in user.run("rollback", status=1).stderr
    return done.stderr, set(codes(document["repaired"]))


def python(user, script):
    return user.run("run", "--", "python", "-c", script).stdout.strip()


def unique(name):
    """Tests share uv's cache, so a package that is to be damaged there has a name of its own."""
    return f"{name}{uuid.uuid4().hex[:8]}"


def test_what_pip_did_is_undone_and_what_the_user_added_stays(installed):
    versions = broken.record(installed)["installed"]
    broken.pip_install(installed, tiny("by-pip", requires=["its-helper"]), tiny("its-helper"))
    broken.torch_with_its_dependencies(installed)
    install(installed, broken.torchvision_for_another_torch(), broken.second_triton(), broken.nccl(13))
    install(installed, tiny("numpy", "99.0"), tiny("transformers", "3.0"))
    uv(installed, "uninstall", "safetensors")
    shutil.rmtree(installed.folder / "wheels")

    refused = installed.run("doctor", "--fix", status=2).stderr
    assert "leave out nvidia-nccl-cu13, torchvision and triton-rocm" in refused
    assert "hint: trainready doctor --fix --yes" in refused
    assert installed.active() == 1

    lease = startup.hold(str(installed.environment(1)))  # as a notebook that is still open does
    _, mended = fix(installed, "--yes")
    os.close(lease)
    (installed.home / "state.json").rename(installed.folder / "state.json")  # nor when it is worked out anew
    assert "no earlier environment" in installed.run("rollback", status=1).stderr
    (installed.folder / "state.json").rename(installed.home / "state.json")
    assert "environment 1 is not known to work" in installed.run("rollback", 1, status=1).stderr
    assert mended == {
        *("torch-replaced", "extension-mismatch", "triton-conflict", "runtime-conflict"),
        *("package-changed", "package-missing"),
    }
    assert installed_versions(installed.site_packages()) == versions | {"by-pip": "1.0", "its-helper": "1.0"}
    assert python(installed, "import by_pip, its_helper; print(by_pip.VALUE)") == "1"


def test_damage_that_reached_the_cache_and_the_wheelhouse_does_not_come_back(installed, quick_command):
    own, cut, lost, added = (tiny(unique(name)) for name in ("own", "cut", "lost", "added"))
    wheelhouse = installed.home / "wheelhouse"
    installed.env["PIP_FIND_LINKS"] += f" {installed.folder / 'wheels'}"
    installed.env["UV_LINK_MODE"] = "hardlink"
    broken.wheels(installed, own, cut, lost, added)
    with serve(installed.folder / "wheels") as server:
        for package in (own, cut, lost):
            broken.add_to_lock(installed, package, f"{server.url}/{package.filename}")
        installed.run("add", added.name, command=quick_command)
        site = installed.site_packages()
        for package in (own, added):
            broken.corrupt_in_place(site / package.name / "__init__.py")
        (wheelhouse / cut.filename).write_bytes(cut.wheel()[:50])
        (wheelhouse / lost.filename).unlink()
        install(installed, broken.broken_flash_attn())

        _, mended = fix(installed, "--deep", "--yes", way_back=1)  # made before those packages came
    assert mended == {"files-changed", "extension-mismatch"}
    modules = ", ".join(package.name for package in (own, cut, lost, added))
    assert python(installed, f"import {modules}; print(sum(each.VALUE for each in ({modules})))") == "4"
    assert not (installed.site_packages() / "flash_attn").exists()


def test_an_earlier_environment_with_the_same_altered_file_is_no_way_back(quick):
    install(quick, shared := tiny(unique("shared")))
    quick.run("add", *broken.wheels(quick, tiny("later")))
    (quick.site_packages() / shared.name / "__init__.py").write_text("")
    assert (quick.site_packages(1) / shared.name / "__init__.py").read_text() == ""
    _, mended = fix(quick)
    assert mended == {"files-changed"}
    assert python(quick, f"import {shared.name} as it; print(it.VALUE)") == "1"


def test_a_ruined_environment_whose_lock_names_a_lost_wheel_is_planned_anew(installed):
    install(installed, tiny("by-uv"), gone := tiny("gone"))
    broken.add_to_lock(installed, gone, (installed.folder / "wheels" / gone.filename).as_uri())
    uv(installed, "uninstall", "torch")
    shutil.rmtree(installed.folder / "wheels")
    site = installed.site_packages()
    (site / "transformers/trainer.py").unlink()
    broken.truncate(site / "peft/peft_model.py")
    broken.lose_python(installed)
    (installed.environment(1) / "pyvenv.cfg").unlink()
    (installed.home / "state.json").write_text('{"format": 1, "active": 7}')

    said, mended = fix(installed)
    assert mended == {"torch-replaced", "files-missing", "files-changed", "python-missing", "state-damaged"}
    assert f"{gone.filename} is gone); planning anew" in said
    assert not installed.environment(1).exists()
    assert python(installed, "import by_uv; print(by_uv.VALUE)") == "1"


def test_with_every_record_lost_the_added_packages_still_survive(quick):
    tag = "cp{}{}-cp{}{}-linux_{}".format(*sys.version_info[:2] * 2, platform.machine())
    install(quick, tiny("compiled", tag=tag))
    shutil.rmtree(quick.folder / "wheels")
    broken.truncate(quick.environment(1) / "environment.json")
    broken.truncate(quick.environment(1) / "pylock.toml")
    (quick.home / "state.json").unlink()
    (quick.home / "current").unlink()

    _, mended = fix(quick)
    assert mended == {"record-damaged", "state-damaged"}
    assert python(quick, "import compiled; print(compiled.VALUE)") == "1"


def test_what_an_added_package_lacks_is_installed(quick):
    install(quick, tiny("notebook-tool", requires=["its-library"]))
    broken.wheels(quick, tiny("its-library"))
    quick.env["PIP_FIND_LINKS"] += f" {quick.folder / 'wheels'}"
    _, mended = fix(quick)
    assert mended == {"dependency-conflict"}
    assert python(quick, "import notebook_tool, its_library; print(its_library.VALUE)") == "1"


def test_the_state_and_the_cache_are_mended_in_place(quick):
    module = broken.stale_triton_cache(quick)
    (quick.home / "state.json").write_text("{")
    (quick.home / "current").unlink()
    _, mended = fix(quick)
    assert mended == {"state-damaged", "triton-cache-stale"}
    assert quick.active() == 1
    assert not module.exists()


def test_a_generation_that_waits_is_proven_and_activated(installed):
    broken.make_it_wait(installed)
    _, mended = fix(installed)
    assert (mended, installed.active()) == ({"unverified"}, 1)


def test_only_a_deep_look_sees_damage_at_the_same_size(installed):
    module = installed.site_packages() / "numpy/__init__.py"
    overwrite(module, "raise ImportError('scrambled')\n".ljust(module.stat().st_size, "#"))
    assert findings(installed, status=0) == []
    found = findings(installed, "--deep")
    assert codes(found) == {"files-changed": "error", "import-failed": "error"}
    assert "numpy has 1 altered file: numpy/__init__.py" in messages(found)
    assert "NumPy does not work with torch" in messages(found)
    assert {each["command"] for each in found} == {"trainready doctor --deep --fix"}


def test_a_deep_look_at_a_sound_environment_proves_it_again(installed):
    proof = installed.environment(1) / "evidence.json"
    failure = {"passed": False, "blame": "build", "cause": "the loss did not fall"}
    proof.write_text(json.dumps(json.loads(proof.read_text()) | failure))
    assert codes(findings(installed)) == {"verification-failed": "error"}
    assert findings(installed, "--deep", status=0) == []
    assert json.loads(proof.read_text())["passed"]
