"""`current` and the links in a `--venv` folder, also on drives that hold no links."""

import errno
import json
import shutil
from pathlib import Path

import pytest

from trainready.core import documents
from trainready.core.errors import BadInput
from trainready.core.home import Home
from trainready.doctor.observe import _broken_links
from trainready.env.store import external_venv, links, notebooks, state
from trainready.env.store.generation import numbered
from trainready.llamacpp import store
from trainready.llamacpp.build import LlamaCpp

pytestmark = pytest.mark.linux


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "jupyter"))
    home = Home(tmp_path / "home")
    for number in (1, 2):
        numbered(home, number).folder.mkdir(parents=True)
    return home


def refuse_links(monkeypatch, code=errno.EPERM):
    def refuse(*_):
        raise OSError(code, "refused")

    monkeypatch.setattr(Path, "symlink_to", refuse)


def test_an_empty_folder_in_the_links_place_is_replaced(home):
    home.current.mkdir()
    assert _broken_links(home, numbered(home, 1)) == (str(home.current),)
    state.activate(home, numbered(home, 1))
    assert home.current.readlink() == numbered(home, 1).folder


def test_a_folder_with_files_in_the_links_place_is_named_and_kept(home):
    home.current.mkdir()
    (home.current / "notes.txt").touch()
    with pytest.raises(BadInput, match="current should be a link"):
        state.activate(home, numbered(home, 1))
    links.unlink(home.current)
    assert (home.current / "notes.txt").exists()


def test_a_full_disk_is_not_taken_for_a_drive_without_links(home, monkeypatch):
    refuse_links(monkeypatch, errno.ENOSPC)
    with pytest.raises(OSError, match="refused"):
        links.point(home.current, numbered(home, 1).folder)


def test_without_links_the_kernel_and_llama_cpp_follow_the_active_generation(home, monkeypatch):
    refuse_links(monkeypatch)
    first, second = numbered(home, 1), numbered(home, 2)
    state.activate(home, first)
    kernel = notebooks.register(home, first.venv) / "kernel.json"
    build = LlamaCpp(folder="llama", origin="prebuilt", libraries=(str(first.venv / "lib"), "/opt/rocm"))
    verified = store.VerifiedBuild(build=build, created=documents.now(), tag="b1", torch="2.16.0", files={})
    store.write(home, store.Stored(verified=verified))

    state.activate(home, second)

    assert {path.name for path in home.root.iterdir()} == {"environments", "llama.cpp", "state.json"}
    assert json.loads(kernel.read_text())["argv"][0] == str(second.python)
    assert store.read(home).verified.build.libraries == (str(second.venv / "lib"), "/opt/rocm")
    assert _broken_links(home, second) == ()


def test_without_links_a_venv_folder_does_not_pose_as_an_environment(home, tmp_path, monkeypatch):
    refuse_links(monkeypatch)
    generation, venv = numbered(home, 3), external_venv.new_venv(tmp_path / "mine", 3)
    generation.create(venv)
    venv.mkdir(parents=True)
    (venv / "pyvenv.cfg").touch()
    state.activate(home, generation)
    assert [path.name for path in (tmp_path / "mine").iterdir()] == [external_venv.OURS]
    assert _broken_links(home, generation) == ()
    shutil.rmtree(tmp_path / "mine")
    assert str(tmp_path / "mine/bin") in _broken_links(home, generation)
