import ntpath
from types import SimpleNamespace

import pytest

from trainready.env.inspect import integrity

LONG = "x" * 260


@pytest.mark.parametrize(
    ("path", "reached"),
    [
        (r"C:\env\torch/lib.py", r"C:\env\torch/lib.py"),
        (rf"C:\env\torch/{LONG}", rf"\\?\C:\env\torch\{LONG}"),
        (rf"\\server\share\torch/{LONG}", rf"\\?\UNC\server\share\torch\{LONG}"),
    ],
    ids=["short", "drive", "share"],
)
def test_a_long_path_on_windows_is_looked_up_in_its_extended_form(monkeypatch, path, reached):
    monkeypatch.setattr(integrity, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(integrity, "os", SimpleNamespace(path=ntpath))
    assert integrity._long_path(path) == reached
