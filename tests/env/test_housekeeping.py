"""`--venv` and `clean`: only what is ours is ever deleted."""

import hashlib
import os
from unittest import mock

import pytest

from ci import kill_installs
from trainready.packages.lock import lockfile
from trainready.packages.sources import inventory

pytestmark = [pytest.mark.slow, pytest.mark.linux]


@pytest.mark.parametrize("theirs", ["place/notes.txt", "place/pyvenv.cfg", "place"])
def test_a_place_that_holds_anything_is_refused(user, theirs):
    (user.folder / theirs).parent.mkdir(exist_ok=True)
    (user.folder / theirs).write_text("mine")
    assert "trainready did not make it" in user.run("install", "--venv", "place", status=2).stderr
    assert (user.folder / theirs).read_text() == "mine"


def test_an_environment_in_the_users_place_updates_rolls_back_and_leaves_their_files(tiny_env):
    place = tiny_env.folder / "other drive/my env"

    def imported_from():
        return tiny_env.run(
            "-c", "import numpy; print(numpy.__file__)", command=[str(place / "bin/python")]
        ).stdout

    made = tiny_env.json("install", "--venv", "other drive/my env")
    assert made["python"] == str(place / "bin/python")
    first = imported_from()
    assert first.startswith(str(place))
    (place / "notes.txt").write_text("mine")
    tiny_env.run("install", "--force")
    assert imported_from().startswith(str(place))
    assert imported_from() != first
    tiny_env.run("rollback")
    assert imported_from() == first
    tiny_env.run("doctor", "--python", place)
    (place / "pyvenv.cfg").rename(tiny_env.folder / "pyvenv.cfg")
    assert "link-broken" in tiny_env.run("doctor").stdout
    (tiny_env.folder / "pyvenv.cfg").rename(place / "pyvenv.cfg")

    freed = tiny_env.json("clean", "--all", "--yes")["freed"]
    assert "environment 3" in freed
    assert imported_from() == first
    for name in ("packages/abc/starlette.py", "conversations/kept.json"):
        (tiny_env.home / "studio" / name).parent.mkdir(parents=True)
        (tiny_env.home / "studio" / name).touch()
    tiny_env.run("uninstall", "--yes")
    assert [path.name for path in (tiny_env.home / "studio").iterdir()] == ["conversations"]
    assert [path.name for path in place.iterdir()] == ["notes.txt"]


def test_clean_says_what_it_freed_and_keeps_what_is_needed(tiny_env):
    lock = lockfile.read(tiny_env.environment() / "pylock.toml")
    needed = tiny_env.home / "wheelhouse" / lock.files[0].filename
    needed.parent.mkdir(exist_ok=True)
    needed.write_bytes(b"x")
    (needed.parent / "old-1.0-py3-none-any.whl").write_bytes(bytes(3_000_000))
    inventory.write(needed.parent, {"old-1.0-py3-none-any.whl": hashlib.sha256(bytes(3_000_000)).hexdigest()})
    (tiny_env.home / "environments/7").mkdir()
    (tiny_env.home / "environments/7/unfinished").write_bytes(bytes(2_000_000))

    tiny_env.run("clean", status=2)
    assert (
        tiny_env.run("clean", "--yes").stdout == "  environment 7  2 MB\n  downloads      3 MB\nFreed 5 MB.\n"
    )
    assert needed.exists()
    assert tiny_env.run("clean", "--yes").stdout == "There was nothing to clean.\n"
    tiny_env.assert_torch_works()


def test_clean_deletes_the_weights_that_a_killed_run_was_streaming(tiny_env):
    left = tiny_env.environment() / "scratch/run-abcd1234"
    left.mkdir(parents=True)
    (left / "weights-1").write_bytes(bytes(2_000_000))
    assert tiny_env.json("clean", "--yes")["freed"]["temporary files of killed runs"] == 2_000_000
    assert not left.exists()


def test_installs_and_repairs_survive_kill_9_at_random_moments(tiny_env, monkeypatch, capsys):
    monkeypatch.setattr(kill_installs, "COMPUTE", "import torch; assert torch.ones(3).sum() == 3")
    monkeypatch.chdir(tiny_env.folder)
    with mock.patch.dict(os.environ, tiny_env.env, clear=True):
        kill_installs.main(tiny_env.home, rounds=4, seed=1)
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()] == ["install", "repair"] * 2
