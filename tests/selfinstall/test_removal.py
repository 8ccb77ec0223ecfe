"""`clean` and `uninstall` delete only trainready's files, say what they kept, and need no free space."""

import hashlib
import json
import shutil
import sys
from pathlib import Path

import pytest

from trainready.core.home import Home
from trainready.core.storage import locked
from trainready.env.store import state
from trainready.packages.lock import lockfile
from trainready.packages.lock.lockfile import Lock
from trainready.packages.sources.files import File

pytestmark = pytest.mark.slow

STORED = Path(__file__).parents[1] / "stored/format-1"
SITE = "lib/python3.11/site-packages"
MODEL = b"GGUF from the Hub"
FETCHED = f"models/hub/zoe--tiny/{hashlib.sha256(MODEL).hexdigest()[:12]}"
MARKERS = (".deleted", ".trainready")
DOWNLOAD = "old-1.0-py3-none-any.whl"
OURS = (
    "uv-cache/archive-v0/abc/torch/lib.so",
    f"wheelhouse/{DOWNLOAD}",
    "wheelhouse/llama-b9222-bin-macos-arm64.tar.gz",
    "wheelhouse/llama-b9222-bin-ubuntu-x64.tar.gz.0123456789ab.part",
    "scratch/tmpab12cd34/pyproject.toml",
    "llama.cpp/builds/0123456789/llama-server",
    "serving/logs/20261201-101010-ab12.log",
    "managers/manager-a1B2c3/bin/python",
    "studio/jobs/18ab/log",
    f"{FETCHED}/tiny-Q8_0.gguf",
)


def write(path, content=b"mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def files_in(folder):
    return {path for path in folder.rglob("*") if path.is_file() and path.name not in MARKERS}


@pytest.fixture
def home(user):
    """As the first release left it: an active environment, the one before it, a named one, and caches."""
    shutil.copytree(STORED / "home", user.home, ignore=shutil.ignore_patterns("conversations"))
    first = user.home / "environments/1"
    write(first / SITE / "torch/lib.so", bytes(100_000))
    write(first / SITE / "torch-2.dist-info/RECORD", b"torch/lib.so,,\n../../../bin/torchrun,,\n")
    write(first / "bin/torchrun")
    shutil.copytree(first, user.home / "environments/2")
    shutil.copytree(first, user.home / "named/other/environments/1")
    downloaded = File("old", "1.0", f"https://example.org/{DOWNLOAD}", hashlib.sha256(MODEL).hexdigest())
    (first / "pylock.toml").write_text(lockfile.dumps(Lock("3.11", (downloaded,))))
    write(user.home / "named/other/state.json", b'{"format": 1, "active": 1}')
    write(user.home / "state.json", b'{"format": 1, "active": 2, "previous": 1}')
    for name in OURS:
        write(user.home / name, MODEL)
    return user.home


def test_a_home_without_records_is_removed_whole(user, home):
    cleaned = user.json("clean", "--all", "--yes")
    assert cleaned["kept"] == []
    assert {"environment 1", "downloads", "models for chat and serve"} <= cleaned["freed"].keys()
    assert not (home / "environments/1").exists()
    assert json.loads((home / "state.json").read_text())["previous"] is None
    assert "Kept" not in user.run("uninstall", "--yes").stdout
    assert not home.exists()


def test_the_users_files_stay_wherever_they_are(user, home):
    places = (
        *("", "models", "models/converted", FETCHED, "wheelhouse", "uv-cache", "scratch", "llama.cpp/builds"),
        *("serving/logs", "serving/claude", "studio/jobs", "managers/manager-a1B2c3", "pythons"),
        *("environments", "environments/1", "environments/1/bin", f"environments/2/{SITE}/torch"),
        *("named", "named/other", "named/other/environments/1"),
    )
    names = (
        "notes.txt",
        "mine-Q8_0.gguf",
        "backup-2026.tar.gz",
        "flash_attn-2.8-cp311-cp311-linux_x86_64.whl",
    )
    theirs = {write(home / place / name) for place in places for name in names}
    runs = [home / "models/my-run", home / "uv-cache/archive-v0/my-run"]
    for run in runs:
        theirs |= files_in(shutil.copytree(STORED / "lora-run", run))

    for _ in range(2):
        kept = user.json("clean", "--all", "--yes")["kept"]
        assert theirs <= files_in(home)
        assert {"path": str(runs[0]), "reason": "it is a training run"} in kept
    assert (
        "notes.txt: trainready did not write it" in user.run("uninstall", "--name", "other", "--yes").stdout
    )

    lines = user.run("uninstall", "--yes").stdout.splitlines()
    assert files_in(home) == theirs
    named = [Path(line.removeprefix("Kept ").rpartition(": ")[0]) for line in lines[1:]]
    assert all(any(map(path.is_relative_to, named)) for path in theirs)


@pytest.mark.parametrize("words", ["clean", "clean --all", "uninstall"])
def test_a_download_that_the_user_replaced_stays(user, home, words):
    theirs = write(home / "wheelhouse" / DOWNLOAD, b"my own build")
    (home / "state.json").write_text('{"format": 1, "active": 2}')
    assert f"Kept {theirs}: it has changed" in user.run(*words.split(), "--yes").stdout
    assert theirs.read_bytes() == b"my own build"


def test_a_download_of_the_first_release_is_still_known_after_its_environment_has_gone(user, home):
    user.run("clean", "--yes")
    shutil.rmtree(home / "environments/1")
    assert "downloads" in user.json("clean", "--yes")["freed"]
    assert not (home / "wheelhouse" / DOWNLOAD).exists()

    theirs = write(home / "wheelhouse" / DOWNLOAD, MODEL)
    user.run("uninstall", "--yes")
    assert theirs.exists()


@pytest.mark.parametrize("place", ["models", "wheelhouse", "serving/claude", "environments/1"])
def test_what_uninstall_kept_does_not_block_the_next_install(user, home, place):
    theirs = write(home / place / "notes.txt")
    assert user.run("uninstall", "--yes").stdout.count("Kept") == 1
    with state.exclusive(Home(home)):
        assert theirs.exists()


def test_uninstall_waits_for_a_running_server(user, home):
    with locked(write(home / "serving/servers/20261201-101010-ab12.lock"), print, "serving"):
        assert "`trainready serve` is running" in user.run("uninstall", "--yes", status=1).stderr
        assert (home / "state.json").exists()
    user.run("uninstall", "--yes")
    assert not home.exists()


def test_a_folder_that_is_linked_to_another_drive_loses_only_our_files(user, home):
    (home / "models").rename(user.folder / "drive")
    (home / "models").symlink_to(user.folder / "drive")
    theirs = write(user.folder / "drive/mine.gguf")
    user.run("clean", "--all", "--yes")
    assert files_in(user.folder / "drive") == {theirs}


@pytest.mark.linux
@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
@pytest.mark.parametrize("words", ["clean", "clean --all", "uninstall --name other", "uninstall"])
def test_space_is_freed_on_a_completely_full_disk(user, home, words):
    original = home.rename(user.folder / "original")
    home.mkdir()
    script = f"""
        cp -a "$1/." "$TRAINREADY_HOME"
        cat /dev/zero > "$TRAINREADY_HOME/filler" 2>/dev/null
        echo x 2>/dev/null > "$TRAINREADY_HOME/probe" && exit 9
        "$2" -m trainready {words} --yes && echo x > "$TRAINREADY_HOME/probe"
    """
    disk = ["bwrap", "--dev-bind", "/", "/", "--size", "2000000", "--tmpfs", str(home)]
    user.run(command=[*disk, "sh", "-c", script, "sh", str(original), sys.executable])
