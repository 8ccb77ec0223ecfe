import os
import subprocess
import sys
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import pytest

from tests.probe.stand_ins import PWSH, Registry, needs_pwsh, tool, windows_module
from trainready.environment import contents, state
from trainready.home import Home
from trainready.manager import adoption, batch, launcher, removal, trash

pytestmark = pytest.mark.linux

WINDOWS = SimpleNamespace(platform="win32")
PYTHON = r"managers\manager-a1\Scripts\python.exe"
BIN = PureWindowsPath(r"C:\Users\Zoë\trainready\bin")


def lines_for(home, folder=None):
    command = PureWindowsPath(folder or rf"{home}\bin", "trainready.cmd")
    text = batch.script(command, PureWindowsPath(home, PYTHON), "ours", ("error", "hint")).decode()
    assert "\n" not in text.replace("\r\n", "")
    return text.splitlines()


def test_the_launcher_escapes_what_cmd_would_expand():
    assert rf'set "python=D:\R&D (100%%) !\{PYTHON}"' in lines_for(r"D:\R&D (100%) !")


def test_a_launcher_in_its_home_is_ascii_whatever_the_users_name():
    lines = lines_for(r"C:\Users\Zoë\trainready")
    assert rf'set "python=%~dp0..\{PYTHON}"' in lines
    assert "".join(lines).isascii()


def test_elsewhere_the_one_line_that_is_not_ascii_is_read_as_utf8():
    lines = lines_for(r"D:\模型", r"C:\tools")
    (at,) = [at for at, line in enumerate(lines) if not line.isascii()]
    assert "chcp.com 65001" in lines[at - 1]
    assert "chcp.com %page%" in lines[at + 1]


def test_the_written_launcher_is_known_again_and_ends_before_python_starts(tmp_path, monkeypatch):
    monkeypatch.setattr(launcher, "sys", WINDOWS)
    monkeypatch.delenv("TRAINREADY_BIN_DIR", raising=False)
    path = launcher.location(Home(tmp_path))
    launcher.write(path, Home(tmp_path), tmp_path / "python.exe")
    assert path == tmp_path / "bin/trainready.cmd"
    assert launcher.is_ours(path)
    last = path.read_text().splitlines()[-1]
    assert last.index("goto") < last.index("-m trainready.manager.start %*")


def test_the_launchers_module_finds_the_home_and_passes_the_status(user):
    copy = user.home / "managers/manager-a1"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", copy], check=True)
    (contents.site_packages(copy) / "all.pth").write_text("\n".join(sys.path))
    command = [copy / "bin/python", "-I", "-m", "trainready.manager.start"]
    done = user.run("env", command=command, status=1, TRAINREADY_HOME=None)
    assert f"no environment is installed in {user.home}\n" in done.stderr


def test_copies_on_the_same_python_are_alike_where_that_is_no_link(tmp_path):
    for name in "ab":
        subprocess.run(
            [sys.executable, "-m", "venv", "--without-pip", "--copies", tmp_path / name], check=True
        )
    assert adoption.fingerprint(tmp_path / "a") == adoption.fingerprint(tmp_path / "b")
    (tmp_path / "a/bin/python").unlink()
    assert adoption.fingerprint(tmp_path / "a") != adoption.fingerprint(tmp_path / "b")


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
    module = windows_module(monkeypatch, "trainready.manager.registry", registry, user32=user32)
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


@needs_pwsh
@pytest.mark.parametrize("powershell", [True, False])
def test_uninstall_moves_the_running_files_aside_and_they_go_afterwards(tmp_path, monkeypatch, powershell):
    home = Home(tmp_path / "R&D's hömé")
    state.claim(home)
    for path in (home.managers / "manager-a1/Scripts/python.exe", home.pythons / "cpython-3.12/python.exe"):
        tool(path.parent, path.name, "")
    if powershell:
        tool(tmp_path / "Windows/System32/WindowsPowerShell/v1.0", "powershell.exe", f'exec {PWSH} "$@"')
    unlink, popen, children = os.unlink, subprocess.Popen, []

    def refuse_running(path, **options):
        if str(path).endswith(".exe"):
            raise PermissionError(path)
        unlink(path, **options)

    with monkeypatch.context() as patch:
        patch.setenv("SYSTEMROOT", str(tmp_path / "Windows"))
        patch.setattr(trash, "sys", WINDOWS)
        patch.setattr(os, "unlink", refuse_running)
        patch.setattr(subprocess, "Popen", lambda *line, **options: children.append(popen(*line, **options)))
        kept = removal.uninstall(home)
    if powershell:
        assert (kept, children[0].wait(), home.root.exists()) == ([], 0, False)
    else:
        assert [len(list(Path(each.path).iterdir())) for each in kept] == [2]
