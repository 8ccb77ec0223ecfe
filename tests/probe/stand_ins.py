"""What Windows has and Linux lacks: PowerShell, the registry and a few DLLs."""

import contextlib
import ctypes
import importlib.util
import ntpath
import shutil
import sys

import pytest

from tests.support.cli import REPOSITORY
from trainready.hardware.probe import tools  # noqa: F401 (imported while the platform is still the real one)

PWSH = shutil.which("pwsh") or shutil.which("pwsh", path=REPOSITORY / ".test/pwsh/bin")
needs_pwsh = pytest.mark.skipif(not PWSH, reason="needs pwsh, which .ci/run installs through micromamba")


def tool(folder, name, body):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(f"#!/bin/sh\n{body}\n")
    (folder / name).chmod(0o755)
    return str(folder / name)


class Registry:
    """As the module winreg."""

    HKEY_LOCAL_MACHINE, HKEY_CURRENT_USER, REG_SZ, REG_EXPAND_SZ = "HKLM", "HKCU", 1, 2
    ExpandEnvironmentStrings = staticmethod(ntpath.expandvars)

    def __init__(self):
        self.keys = {}

    def put(self, path, values, kind=REG_SZ):
        self.keys.setdefault(path, {}).update({name: (value, kind) for name, value in values.items()})

    def OpenKey(self, hive, path):
        return contextlib.nullcontext(self.QueryValueEx(self.keys, f"{hive}\\{path}"))

    def CreateKey(self, hive, path):
        return contextlib.nullcontext(self.keys.setdefault(f"{hive}\\{path}", {}))

    def DeleteKey(self, hive, path):
        self.DeleteValue(self.keys, f"{hive}\\{path}")

    def QueryValueEx(self, key, name):
        if name not in key:
            raise FileNotFoundError(name)
        return key[name]

    def QueryInfoKey(self, key):
        return 0, len(key), 0

    def SetValueEx(self, key, name, _, kind, value):
        key[name] = value, kind

    def DeleteValue(self, key, name):
        self.QueryValueEx(key, name)
        del key[name]


def windows_module(monkeypatch, name, registry, **dlls):
    """A private copy of a module that only Windows can import."""
    monkeypatch.setattr(ctypes, "WinDLL", dlls.__getitem__, raising=False)
    spec = importlib.util.find_spec(name)
    module = importlib.util.module_from_spec(spec)
    with monkeypatch.context() as importing:
        importing.setattr(sys, "platform", "win32")
        importing.setitem(sys.modules, "winreg", registry)
        spec.loader.exec_module(module)
    return module
