"""Edits the user's PATH in the Windows registry."""

from __future__ import annotations

import ctypes
import ntpath
import sys
from pathlib import PurePath

assert sys.platform == "win32"

import winreg  # noqa: E402

ENVIRONMENT = "Environment"
RECEIPTS = r"Software\trainready"  # has a value for each folder that we added
HWND_BROADCAST, WM_SETTINGCHANGE, SMTO_ABORTIFHUNG = 0xFFFF, 0x1A, 0x2
WAIT_MILLISECONDS = 1000


def profile() -> str:
    """Returns a phrase that tells the user where PATH is stored."""
    return "your account's variables"


def was_added(folder: PurePath) -> bool:
    return any(_names(entry, folder) for entry in _read()[0])


def add(folder: PurePath) -> bool:
    """Puts a folder first on PATH. Returns False if it was there already."""
    if was_added(folder):
        return False
    with winreg.CreateKey(winreg.HKEY_CURRENT_USER, RECEIPTS) as key:
        winreg.SetValueEx(key, str(folder), 0, winreg.REG_SZ, "added to PATH")
    entries, kind = _read()
    _write([f'"{folder}"' if ";" in str(folder) else str(folder), *entries], kind)
    return True


def remove(folder: PurePath) -> None:
    """Removes a folder from PATH, if trainready added it."""
    with winreg.CreateKey(winreg.HKEY_CURRENT_USER, RECEIPTS) as key:
        try:
            winreg.DeleteValue(key, str(folder))
        except FileNotFoundError:
            pass  # the user's own entry, if any
        else:
            entries, kind = _read()
            _write([entry for entry in entries if not _names(entry, folder)], kind)
        empty = winreg.QueryInfoKey(key)[:2] == (0, 0)
    if empty:
        winreg.DeleteKey(winreg.HKEY_CURRENT_USER, RECEIPTS)


def _names(entry: str, folder: PurePath) -> bool:
    """Returns whether an entry of PATH names this folder."""
    bare = entry.strip('"')
    spellings = (bare, winreg.ExpandEnvironmentStrings(bare))
    return ntpath.normcase(folder) in (ntpath.normcase(ntpath.normpath(each)) for each in spellings)


def _read() -> tuple[list[str], int]:
    """Returns PATH's entries and its registry type. They are not expanded, so that %VARIABLES% survive."""
    try:
        with winreg.OpenKey(winreg.HKEY_CURRENT_USER, ENVIRONMENT) as key:
            value, kind = winreg.QueryValueEx(key, "Path")
    except FileNotFoundError:
        return [], winreg.REG_EXPAND_SZ
    entries: list[str] = []
    parts = value.split(";") if value else []
    for part in parts:
        if entries and entries[-1].count('"') % 2:  # a semicolon between quotes separates nothing
            entries[-1] += f";{part}"
        else:
            entries.append(part)
    return entries, kind


def _write(entries: list[str], kind: int) -> None:
    with winreg.CreateKey(winreg.HKEY_CURRENT_USER, ENVIRONMENT) as key:
        winreg.SetValueEx(key, "Path", 0, kind, ";".join(entries))
    # Without this message, Explorer and the terminals that it starts keep the old PATH until the next login.
    everyone = ctypes.c_void_p(HWND_BROADCAST)
    ctypes.WinDLL("user32").SendMessageTimeoutW(
        everyone, WM_SETTINGCHANGE, None, ENVIRONMENT, SMTO_ABORTIFHUNG, WAIT_MILLISECONDS, None
    )
