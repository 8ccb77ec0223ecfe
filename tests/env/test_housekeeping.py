"""`--venv` and `clean`: only what is ours is ever deleted."""

import hashlib
import os
from unittest import mock

import pytest

from ci import kill_installs
from trainready.packages.sources import inventory

pytestmark = [pytest.mark.slow, pytest.mark.linux]


@pytest.mark.parametrize("theirs", ["place/notes.txt", "place/pyvenv.cfg", "place"])
def test_a_place_that_holds_anything_is_refused(user, theirs):
    (user.folder / theirs).parent.mkdir(exist_ok=True)
    (user.folder / theirs).write_text("mine")
    assert "trainready did not make it" in user.run("install", "--venv", "place", status=2).stderr
    assert (user.folder / theirs).read_text() == "mine"


def test_an_environment_in_the_users_place_updates_rolls_back_and_leaves_their_files(quick):
    place = quick.folder / "other drive/my env"

    def imported_from():
        return quick.run(
            "-c", "import numpy; print(numpy.__file__)", command=[str(place / "bin/python")]
        ).stdout

    made = quick.json("install", "--venv", "other drive/my env", FINE_TUNE="1")
    assert made["python"] == str(place / "bin/python")
    first = imported_from()
    assert first.startswith(str(place))
    (place / "notes.txt").write_text("mine")
    quick.run("install", "--force")
    assert imported_from().startswith(str(place))
    assert imported_from() != first
    quick.run("rollback")
    assert imported_from() == first
    quick.run("doctor", "--python", place)
    (place / "pyvenv.cfg").rename(quick.folder / "pyvenv.cfg")
    assert "link-broken" in quick.run("doctor").stdout
    (quick.folder / "pyvenv.cfg").rename(place / "pyvenv.cfg")

    freed = quick.json("clean", "--all", "--yes")["freed"]
    assert "environment 3" in freed
    assert imported_from() == first
    for name in ("packages/abc/starlette.py", "conversations/kept.json"):
        (quick.home / "studio" / name).parent.mkdir(parents=True)
        (quick.home / "studio" / name).touch()
    quick.run("uninstall", "--yes")
    assert [path.name for path in (quick.home / "studio").iterdir()] == ["conversations"]
    assert [path.name for path in place.iterdir()] == ["notes.txt"]


def test_clean_says_what_it_freed_and_keeps_what_is_needed(installed, real_lock):
    needed = installed.home / "wheelhouse" / real_lock.files[0].filename
    needed.parent.mkdir(exist_ok=True)
    needed.write_bytes(b"x")
    (needed.parent / "old-1.0-py3-none-any.whl").write_bytes(bytes(3_000_000))
    inventory.write(needed.parent, {"old-1.0-py3-none-any.whl": hashlib.sha256(bytes(3_000_000)).hexdigest()})
    (installed.home / "environments/7").mkdir()
    (installed.home / "environments/7/unfinished").write_bytes(bytes(2_000_000))

    installed.run("clean", status=2)
    assert (
        installed.run("clean", "--yes").stdout
        == "  environment 7  2 MB\n  downloads      3 MB\nFreed 5 MB.\n"
    )
    assert needed.exists()
    assert installed.run("clean", "--yes").stdout == "There was nothing to clean.\n"
    installed.assert_torch_computes()


def test_installs_and_repairs_survive_kill_9_at_random_moments(quick, monkeypatch, capsys):
    monkeypatch.setattr(
        kill_installs, "TRAINREADY", quick.command
    )  # so the kills fall where files are written
    monkeypatch.chdir(quick.folder)
    with mock.patch.dict(os.environ, quick.env, clear=True):
        kill_installs.main(quick.home, rounds=2, seed=1)
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()] == ["install", "repair"]
