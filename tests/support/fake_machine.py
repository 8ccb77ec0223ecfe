"""Shows the live probe a recorded machine's /sys and /dev, in a mount namespace."""

import shutil

import pytest

from tests.support.cli import COMMAND

needs_bubblewrap = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")


def inside(snapshot, folder):
    """Returns the command line that runs trainready on the snapshot's machine."""
    (folder / "sys").mkdir(parents=True)
    for path, text in snapshot["files"].items():
        if path.startswith("/sys/"):
            (folder / path[1:]).parent.mkdir(parents=True, exist_ok=True)
            (folder / path[1:]).write_text(text)
    command = ["bwrap", "--bind", "/", "/", "--ro-bind", folder / "sys", "/sys", "--dev", "/dev"]
    (folder / "node").touch()
    for node in snapshot.get("devices", ()):
        command += ["--bind", folder / "node", node]
    return [*map(str, command), *COMMAND]
