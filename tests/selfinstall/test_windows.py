import errno
import os
import subprocess
import sys
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from installer.scripts import Script

from tests.probe.stand_ins import PWSH, Registry, needs_pwsh, tool, windows_module
from trainready.core import documents
from trainready.core.errors import BadInput
from trainready.core.home import Home
from trainready.env.inspect import contents
from trainready.env.store import state
from trainready.selfinstall import executable, launcher, removal, self_update, trash

pytestmark = pytest.mark.linux

WINDOWS = SimpleNamespace(platform="win32")
PYTHON = r"managers\manager-a1\Scripts\python.exe"
BIN = PureWindowsPath(r"C:\Users\Zoë\trainready\bin")


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setattr(launcher, "sys", WINDOWS)
    monkeypatch.delenv("TRAINREADY_BIN_DIR", raising=False)
    return Home(tmp_path)


def test_the_launcher_starts_the_manager_in_isolated_mode(home):
    path, python = launcher.location(home), PureWindowsPath(r"D:\R&D (100%) 模型", PYTHON)
    launcher.write(path, home, python)
    assert path == home.root / "bin/trainready.exe"
    assert launcher.is_ours(path)
    assert f'#!"{python}" -I -X utf8\n'.encode() in path.read_bytes()


def test_the_trainready_exe_of_a_pip_install_is_not_overwritten(home):
    theirs = Script("trainready", "trainready.cli", "main", "console").generate("python.exe", "win-amd64")[1]
    (path := home.root / "trainready.exe").write_bytes(theirs)
    with pytest.raises(BadInput, match="is not trainready's launcher"):
        launcher.write(path, home, Path(PYTHON))
    assert path.read_bytes() == theirs


@pytest.mark.parametrize(("remark", "stays"), [(launcher.SIGNATURE, False), ("My own wrapper", True)])
def test_the_first_releases_batch_file_gives_way_in_its_own_folder(home, remark, stays):
    batch_file = home.root / "trainready.cmd"
    batch_file.write_text(f"@echo off\nrem {remark}.\n")
    documents.write(home.manager, launcher.Installation("manager-a0", str(batch_file)))
    launcher.write(launcher.location(home), home, Path(PYTHON))
    assert (home.root / "trainready.exe").exists()
    assert batch_file.exists() == stays


def test_a_running_launcher_stays_if_its_successor_cannot_be_written(home, monkeypatch):
    path = launcher.location(home)
    launcher.write(path, home, Path(PYTHON))
    before = path.read_bytes()
    running_then_full = Mock(side_effect=[PermissionError(), OSError(errno.ENOSPC, "full")])
    monkeypatch.setattr(executable, "replace_file", running_then_full)
    with pytest.raises(OSError, match="full"):
        launcher.write(path, home, Path("another.exe"))
    assert {each: each.read_bytes() for each in path.parent.iterdir()} == {path: before}


def test_the_launchers_script_finds_the_home_and_passes_the_status(user):
    copy = user.home / "managers/manager-a1"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", copy], check=True)
    (contents.site_packages(copy) / "all.pth").write_text("\n".join(sys.path))
    executable.write(path := user.folder / "trainready.exe", Path(PYTHON))
    done = user.run("env", command=[copy / "bin/python", "-I", path], status=1, TRAINREADY_HOME=None)
    assert f"no environment is installed in {user.home}\n" in done.stderr


def test_copies_on_the_same_python_are_alike_where_that_is_no_link(tmp_path):
    for name in "ab":
        subprocess.run(
            [sys.executable, "-m", "venv", "--without-pip", "--copies", tmp_path / name], check=True
        )
    assert self_update.fingerprint(tmp_path / "a") == self_update.fingerprint(tmp_path / "b")
    (tmp_path / "a/bin/python").unlink()
    assert self_update.fingerprint(tmp_path / "a") != self_update.fingerprint(tmp_path / "b")


@needs_pwsh
def test_powershell_runs_the_quoted_path(tmp_path, monkeypatch):
    monkeypatch.setattr(launcher, "sys", WINDOWS)
    assert launcher.quoted(BIN) == str(BIN)
    path = Path(tool(tmp_path / "O'Neil\u2019s $5 & 10%", "trainready", "echo started $1"))
    line = f"{launcher.quoted(path)} list"
    assert subprocess.check_output([PWSH, "-NoProfile", "-Command", line]) == b"started list\n"


@pytest.fixture
def account(monkeypatch):
    registry, told = Registry(), []
    user32 = SimpleNamespace(SendMessageTimeoutW=lambda *arguments: told.append(arguments[1:4]))
    module = windows_module(monkeypatch, "trainready.selfinstall.registry", registry, user32=user32)
    return module, registry, told


@pytest.mark.parametrize("folder", [BIN, PureWindowsPath(r"D:\a;b\bin")])
@pytest.mark.parametrize(("old", "kind"), [(r'%USERPROFILE%\x;;"C:\y;z";', 2), (r"C:\x", 1), ("", 2)])
def test_the_path_gains_the_folder_once_and_is_then_as_it_was(account, folder, old, kind):
    path, registry, told = account
    registry.put(r"HKCU\Environment", {"Path": old}, kind)
    assert [path.add(folder), path.add(folder), path.was_added(folder)] == [True, False, True]
    assert registry.keys[r"HKCU\Environment"]["Path"][0].lstrip('"').startswith(str(folder))
    path.remove(folder)
    assert registry.keys == {r"HKCU\Environment": {"Path": (old, kind)}}
    assert told == [(0x1A, None, "Environment")] * 2


def test_an_entry_that_the_user_made_is_neither_doubled_nor_removed(account, monkeypatch):
    path, registry, told = account
    monkeypatch.setenv("USERPROFILE", r"C:\Users\Zoë")
    registry.put(r"HKCU\Environment", {"Path": "%USERPROFILE%\\TrainReady\\bin\\"}, 2)
    assert not path.add(BIN)
    path.remove(BIN)
    assert path.was_added(BIN)
    assert (told, list(registry.keys)) == ([], [r"HKCU\Environment"])


@pytest.mark.slow
@needs_pwsh
@pytest.mark.parametrize("powershell", [True, False])
def test_uninstall_moves_the_running_files_aside_and_they_go_afterwards(tmp_path, monkeypatch, powershell):
    home = Home(tmp_path / "R&D's hömé")
    state.claim(home)
    for path in (home.managers / "manager-a1/Scripts/python.exe", home.pythons / "cpython-3.12/python.exe"):
        tool(path.parent, path.name, "")
    command = tmp_path / "another drive/trainready.exe"
    command.parent.mkdir()
    executable.write(command, Path(PYTHON))
    documents.write(home.manager, launcher.Installation("manager-a1", str(command)))
    if powershell:
        tool(tmp_path / "Windows/System32/WindowsPowerShell/v1.0", "powershell.exe", f'exec {PWSH} "$@"')
    unlink, popen, children = os.unlink, subprocess.Popen, []

    def refuse_running(path, **options):
        if str(path).endswith(".exe"):
            raise PermissionError(path)
        unlink(path, **options)

    def refuse_across_drives(source, target):
        if source == command and target.parent != command.parent:
            raise OSError(errno.EXDEV, "not the same drive")
        return source.rename(target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", refuse_across_drives)
        patch.setenv("HOME", str(tmp_path))
        patch.setenv("SYSTEMROOT", str(tmp_path / "Windows"))
        patch.setattr(trash, "sys", WINDOWS)
        patch.setattr(os, "unlink", refuse_running)
        patch.setattr(subprocess, "Popen", lambda *line, **options: children.append(popen(*line, **options)))
        kept = removal.uninstall(home)
    if powershell:
        assert (kept, children[0].wait(), home.root.exists()) == ([], 0, False)
        assert list(command.parent.iterdir()) == []
    else:
        in_the_home, renamed = (Path(each.path) for each in kept)
        assert len(list(in_the_home.iterdir())) == 2
        assert list(command.parent.iterdir()) == [renamed] != [command]
