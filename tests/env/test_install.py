"""`install` with real uv. Whatever goes wrong, the previous environment still works."""

import os
import shutil
import signal
import socket
import time

import pytest
import tomli
from packaging.pylock import Pylock

from tests.support.cli import COMMAND, User
from tests.support.fake_machine import inside, needs_bubblewrap
from tests.support.planning import case
from tests.support.stand_in_verifier import HANG_MARKER

pytestmark = [pytest.mark.slow, pytest.mark.linux]

VERIFYING = "../verifying"


def start_install(user, stage, *arguments):
    """Starts an install, and returns it once the path `stage` exists in the home.

    The install hangs in its verification, so that it cannot finish before the test interrupts it.
    """
    verifying = user.home / VERIFYING
    verifying.unlink(missing_ok=True)
    child = user.start("install", *arguments, **{HANG_MARKER: str(verifying)})
    while not (user.home / stage).exists() and not verifying.exists():
        assert child.poll() is None, child.communicate()
        time.sleep(0.002)
    return child


def test_the_lock_is_a_standard_one_with_a_hash_for_every_file(template):
    lock = Pylock.from_dict(tomli.loads((template.environment() / "pylock.toml").read_text()))
    assert {"torch", "triton", "bitsandbytes", "transformers", "peft"} <= {
        each.name for each in lock.packages
    }
    assert all(len(package.wheels[0].hashes["sha256"]) == 64 for package in lock.packages)


def test_an_unchanged_install_makes_no_generation(tiny_env):
    assert tiny_env.json("install")["changed"] is False
    assert [each["number"] for each in tiny_env.json("list")["environments"]] == [1]


def test_an_environment_that_lost_files_is_not_called_up_to_date(tiny_env):
    (tiny_env.site_packages() / "torch/__init__.py").unlink()
    assert tiny_env.json("install")["changed"] is True
    tiny_env.assert_torch_works()


def test_update_rollback_and_the_rule_for_old_generations(tiny_env):
    assert "no earlier environment" in tiny_env.run("rollback", status=1).stderr
    evidence = tiny_env.json("install", "--no-kernels")["evidence"]
    assert (tiny_env.active(), evidence["kernels"]) == (2, "reference")
    assert tiny_env.json("plan", "--offline")["request"] == {
        "backend": "cpu",
        "gpus": [],
        "torch": None,
        "kernels": False,
        "extras": [],
        "added": [],
        "venv": None,
        "name": None,
        "jupyter": False,
        "for_profile": False,
    }

    assert tiny_env.json("rollback")["number"] == 1
    assert (tiny_env.home / "current").resolve() == tiny_env.environment(1)
    assert tiny_env.json("plan", "--offline")["request"]["kernels"] is True
    assert tiny_env.json("rollback")["number"] == 2

    # An editor's Python, started through the link, keeps its generation alive and keeps importing from it.
    tiny_env.run("rollback", 1)
    script = "print(flush=True); input(); import numpy; print(numpy.__file__)"
    editor = tiny_env.start("-c", script, command=[str(tiny_env.home / "current/bin/python")], stdin=-1)
    editor.stdout.readline()
    tiny_env.run("rollback", 2)
    tiny_env.run("install", "--force")
    assert [each["number"] for each in tiny_env.json("list")["environments"]] == [1, 2, 3]
    assert "is using environment 1" in tiny_env.run("uninstall", "--yes", status=1).stderr
    assert editor.communicate("\n")[0].startswith(str(tiny_env.environment(1)))
    tiny_env.run("install")
    assert [each["number"] for each in tiny_env.json("list")["environments"]] == [2, 3]


def test_kill_9_at_each_stage_costs_nothing_and_the_next_run_finishes(tiny_env):
    shutil.rmtree(tiny_env.home / "scratch", ignore_errors=True)
    stages = ["scratch", "environments/2", "environments/3/bin/pip", VERIFYING]
    for stage in stages:
        with start_install(tiny_env, stage, "--no-kernels") as child:
            os.killpg(child.pid, signal.SIGKILL)
        assert tiny_env.active() == 1
    tiny_env.run("verify")
    assert tiny_env.active() == 1  # a cancelled install is not activated behind the user's back
    last = max(path.name for path in (tiny_env.home / "environments").iterdir())
    assert f"Environment {last} already has" in tiny_env.run("install", "--no-kernels").stderr
    assert sorted(path.name for path in (tiny_env.home / "environments").iterdir()) == ["1", last]


@pytest.mark.parametrize("stage", ["environments/2", VERIFYING])
def test_ctrl_c_says_how_things_stand(tiny_env, stage):
    with start_install(tiny_env, stage, "--force") as child:
        os.killpg(child.pid, signal.SIGINT)
        stderr = child.communicate()[1]
    assert child.returncode == 130
    assert stderr.endswith(
        "error: interrupted\n\nhint: run the same command again; finished downloads are kept\n"
    )
    assert tiny_env.active() == 1


def test_a_second_install_at_once_is_told_so(tiny_env):
    with start_install(tiny_env, VERIFYING, "--force") as first:
        try:
            assert "another trainready is already at work" in tiny_env.run("install", status=1).stderr
            tiny_env.assert_torch_works()
        finally:
            os.killpg(first.pid, signal.SIGKILL)


def test_an_unreachable_index_is_named(tiny_env):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        mirror = f"http://me:secret@{address}"
        done = tiny_env.run(
            "install", "--force", status=1, TRAINREADY_MIRROR=mirror, PIP_FIND_LINKS=None, PIP_NO_INDEX=None
        )
    assert f"error: no cpu build of torch is available: cannot reach {address}" in done.stderr
    assert "Environment 1 is still the active one." in done.stderr
    assert "secret" not in done.stderr + (tiny_env.home / "trainready.log").read_text()


@needs_bubblewrap
@pytest.mark.parametrize(("megabytes", "cause"), [(400, "not enough disk space"), (0.02, "the disk is full")])
def test_a_small_disk_is_named(user, offline_settings, megabytes, cause):
    user.home.mkdir()
    small = ["bwrap", "--dev-bind", "/", "/", "--size", str(int(megabytes * 1e6)), "--tmpfs", str(user.home)]
    done = user.run(
        "install", status=1, command=[*small, *COMMAND], **offline_settings | {"UV_CACHE_DIR": None}
    )
    assert f"error: {cause}" in done.stderr
    assert "hint: free some space, or set TRAINREADY_HOME" in done.stderr


@needs_bubblewrap
def test_a_gpu_machine_never_settles_for_a_cpu_wheel(tmp_path, tiny_wheels):
    user = User.offline(tmp_path, tiny_wheels)
    command = inside(case("rx6900xt-linux-nixos"), user.folder / "machine")
    done = user.run("install", status=1, command=command)
    assert "error: no rocm build of torch is available" in done.stderr
    assert user.json("list")["environments"] == []


def test_a_damaged_state_is_named_and_written_anew(tiny_env):
    (tiny_env.home / "state.json").write_text('{"format": 1, "act')
    assert "state.json: it is not JSON" in tiny_env.run("run", "python", status=1).stderr
    assert tiny_env.json("install")["changed"] is False
    assert tiny_env.active() == 1


def test_a_state_from_a_later_release_is_left_alone(tiny_env):
    (tiny_env.home / "state.json").write_text('{"format": 2}')
    assert "it has format 2" in tiny_env.run("install", status=1).stderr
    assert (tiny_env.home / "state.json").read_text() == '{"format": 2}'


def test_a_home_with_somebody_elses_folders_is_refused(user):
    (user.home / "scratch").mkdir(parents=True)
    assert "was not made by trainready" in user.run("install", status=2).stderr
    user.run("uninstall", "--yes")
    assert (user.home / "scratch").exists()


def test_uninstall_needs_consent_and_spares_what_is_not_ours(tiny_env):
    (tiny_env.home / "my-adapter").mkdir()
    assert tiny_env.run("uninstall", status=2).stderr.endswith("hint: trainready uninstall --yes\n")
    assert tiny_env.active() == 1
    tiny_env.run("uninstall", "--yes")
    assert [path.name for path in tiny_env.home.iterdir()] == ["my-adapter"]
