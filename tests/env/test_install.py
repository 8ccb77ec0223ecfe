"""Real uv and real wheels. Whatever goes wrong, the previous environment still works."""

import os
import signal
import socket
import time

import pytest
import tomli
from packaging.pylock import Pylock

from tests.support.cli import COMMAND
from tests.support.fake_machine import inside, needs_bubblewrap
from tests.support.planning import case

pytestmark = [pytest.mark.slow, pytest.mark.linux]


def wait_for(path, child):
    while not path.exists():
        assert child.poll() is None, child.communicate()
        time.sleep(0.005)


def test_the_lock_is_a_standard_one_with_a_hash_for_every_file(template):
    lock = Pylock.from_dict(tomli.loads((template.environment() / "pylock.toml").read_text()))
    assert {"torch", "triton", "bitsandbytes", "transformers", "peft"} <= {
        each.name for each in lock.packages
    }
    assert all(len(package.wheels[0].hashes["sha256"]) == 64 for package in lock.packages)


def test_an_unchanged_install_makes_no_generation(installed):
    assert installed.json("install")["changed"] is False
    assert [each["number"] for each in installed.json("list")["environments"]] == [1]


def test_an_environment_that_lost_files_is_not_called_up_to_date(quick):
    (quick.site_packages() / "torch/__init__.py").unlink()
    assert quick.json("install")["changed"] is True
    quick.assert_torch_computes()


def test_update_rollback_and_the_rule_for_old_generations(quick):
    assert "no earlier environment" in quick.run("rollback", status=1).stderr
    evidence = quick.json("install", "--no-kernels", FINE_TUNE="1")["evidence"]
    assert (quick.active(), evidence["kernels"]) == (2, "reference")
    assert quick.json("plan", "--offline")["request"] == {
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

    assert quick.json("rollback")["number"] == 1
    assert (quick.home / "current").resolve() == quick.environment(1)
    assert quick.json("plan", "--offline")["request"]["kernels"] is True
    assert quick.json("rollback")["number"] == 2

    # An editor's Python, started through the link, holds its generation and keeps importing from it.
    quick.run("rollback", 1)
    script = "print(flush=True); input(); import numpy; print(numpy.__file__)"
    editor = quick.start("-c", script, command=[str(quick.home / "current/bin/python")], stdin=-1)
    editor.stdout.readline()
    quick.run("rollback", 2)
    quick.run("install", "--force")
    assert [each["number"] for each in quick.json("list")["environments"]] == [1, 2, 3]
    assert "is using environment 1" in quick.run("uninstall", "--yes", status=1).stderr
    assert editor.communicate("\n")[0].startswith(str(quick.environment(1)))
    quick.run("install")
    assert [each["number"] for each in quick.json("list")["environments"]] == [2, 3]


def test_kill_9_at_each_stage_costs_nothing_and_the_next_run_finishes(quick):
    stages = ["scratch", "environments/2", "environments/3/bin/torchrun", "environments/4/environment.json"]
    for stage in stages:
        with quick.start("install", "--no-kernels", FINE_TUNE="1") as child:
            wait_for(quick.home / stage, child)
            os.killpg(child.pid, signal.SIGKILL)
        assert quick.active() == 1
    quick.run("verify")
    assert quick.active() == 1  # a cancelled install is not activated behind the user's back
    assert "Environment 4 already holds" in quick.run("install", "--no-kernels", FINE_TUNE="1").stderr
    assert sorted(path.name for path in (quick.home / "environments").iterdir()) == ["1", "4"]


@pytest.mark.parametrize("stage", ["environments/2", "environments/2/environment.json"])
def test_ctrl_c_says_how_things_stand(quick, stage):
    with quick.start("install", "--force", FINE_TUNE="1") as child:
        wait_for(quick.home / stage, child)
        os.killpg(child.pid, signal.SIGINT)
        stderr = child.communicate()[1]
    assert child.returncode == 130
    assert stderr.endswith(
        "error: interrupted\n\nhint: run the same command again; finished downloads are kept\n"
    )
    assert quick.active() == 1


def test_a_second_install_at_once_is_told_so(installed):
    with installed.start("install", "--force") as first:
        wait_for(installed.home / "environments/2", first)
        os.killpg(first.pid, signal.SIGSTOP)
        try:
            assert "another trainready is already at work" in installed.run("install", status=1).stderr
            installed.assert_torch_computes()
        finally:
            os.killpg(first.pid, signal.SIGKILL)


def test_an_unreachable_index_is_named(installed):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        mirror = f"http://me:secret@{address}"
        done = installed.run(
            "install", "--force", status=1, TRAINREADY_MIRROR=mirror, PIP_FIND_LINKS=None, PIP_NO_INDEX=None
        )
    assert f"error: no cpu build of torch could be had: cannot reach {address}" in done.stderr
    assert "Environment 1 is still the active one." in done.stderr
    assert "secret" not in done.stderr + (installed.home / "trainready.log").read_text()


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
def test_a_gpu_machine_never_settles_for_the_cpu_wheel_that_lies_there(user, offline_settings):
    command = inside(case("rx6900xt-linux-nixos"), user.folder / "machine")
    done = user.run("install", status=1, command=command, **offline_settings)
    assert "error: no rocm build of torch could be had" in done.stderr
    assert user.json("list")["environments"] == []


def test_a_damaged_state_is_named_and_written_anew(installed):
    (installed.home / "state.json").write_text('{"format": 1, "act')
    assert "state.json: it is not JSON" in installed.run("run", "python", status=1).stderr
    assert installed.json("install")["changed"] is False
    assert installed.active() == 1


def test_a_state_from_a_later_release_is_left_alone(installed):
    (installed.home / "state.json").write_text('{"format": 2}')
    assert "it has format 2" in installed.run("install", status=1).stderr
    assert (installed.home / "state.json").read_text() == '{"format": 2}'


def test_a_home_with_somebody_elses_folders_is_refused(user):
    (user.home / "scratch").mkdir(parents=True)
    assert "was not made by trainready" in user.run("install", status=2).stderr
    user.run("uninstall", "--yes")
    assert (user.home / "scratch").exists()


def test_uninstall_needs_consent_and_spares_what_is_not_ours(installed):
    (installed.home / "my-adapter").mkdir()
    assert installed.run("uninstall", status=2).stderr.endswith("hint: trainready uninstall --yes\n")
    assert installed.active() == 1
    installed.run("uninstall", "--yes")
    assert [path.name for path in installed.home.iterdir()] == ["my-adapter"]
