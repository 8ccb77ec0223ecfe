"""Makes a prefix with Windows' CPython and PowerShell 7 from conda-forge, and fills the gaps of Wine 8."""

from __future__ import annotations

import hashlib
import json
import shutil
import subprocess
from pathlib import Path

from .prefix import POWERSHELL_FOLDER, PYTHON_FOLDER, PYTHON_VERSION, Prefix

HERE = Path(__file__).parent
COMPILER = "x86_64-w64-mingw32-gcc"
TOOLS = {
    "wine": "apt-get install wine wine64 wine64-preloader",
    COMPILER: "apt-get install gcc-mingw-w64-x86-64-win32",
    "micromamba": "see https://mamba.readthedocs.io",
}
DEBUGGER_KEY = r"HKLM\Software\Microsoft\Windows NT\CurrentVersion\AeDebug"


def provision(prefix: Prefix) -> None:
    """Makes the prefix anew, unless the same code and the same Wine have already finished it."""
    missing = [f"{tool} ({how})" for tool, how in TOOLS.items() if not shutil.which(tool)]
    if missing:
        raise RuntimeError(f"the tests under Wine need {', '.join(missing)}")

    stamp, recipe = prefix.folder / "recipe", _recipe_hash()
    if stamp.exists() and stamp.read_text() == recipe:
        return
    shutil.rmtree(prefix.folder, ignore_errors=True)
    prefix.drive_c.mkdir(parents=True)
    _install_python_and_powershell(prefix)
    with prefix.booted():
        prefix.run("winecfg", "-v", "win10").check_returncode()
        # Otherwise a crash waits for ever in Wine's debugger.
        prefix.run("reg", "add", DEBUGGER_KEY, "/v", "Debugger", "/d", "", "/f").check_returncode()
    _fill_gaps(prefix)
    stamp.write_text(recipe)


def _recipe_hash() -> str:
    digest = hashlib.sha256(subprocess.check_output(["wine", "--version"], stderr=subprocess.DEVNULL))
    for path in (Path(__file__), HERE / "prefix.py", *sorted(HERE.glob("*.c"))):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _install_python_and_powershell(prefix: Prefix) -> None:
    python = prefix.host_path(PYTHON_FOLDER)
    create = ["micromamba", "create", "--quiet", "--yes", "--prefix", str(python), "--platform", "win-64"]
    packages = [f"python={PYTHON_VERSION}", "pip", "powershell=7"]
    subprocess.run([*create, "--channel", "conda-forge", *packages], check=True)
    (python / "powershell").rename(prefix.host_path(POWERSHELL_FOLDER))

    # micromamba lays pip out as for Linux, and that `lib` would hide `Lib` from Wine.
    for package in python.glob("lib/python*/site-packages/*"):
        package.rename(python / "Lib/site-packages" / package.name)
    shutil.rmtree(python / "lib")


def _fill_gaps(prefix: Prefix) -> None:
    python, system = prefix.host_path(PYTHON_FOLDER), prefix.drive_c / "windows/system32"

    # `platform` asks WMI through this module, which aborts in Wine. Without it, Python uses its fallback.
    (python / "DLLs/_wmi.pyd").unlink()

    # Wine's own C runtime lacks `crealf`, which NumPy calls.
    (system / "ucrtbase.dll").unlink()
    shutil.copyfile(python / "ucrtbase.dll", system / "ucrtbase.dll")

    _compile("process_prng.c", system / "bcryptprimitives.dll", "-shared", "-ladvapi32")
    folder = f"-DPOWERSHELL_FOLDER=L{json.dumps(str(POWERSHELL_FOLDER))}"
    pwsh = prefix.host_path(POWERSHELL_FOLDER / "pwsh.exe")
    _compile("powershell_host.c", pwsh, "-municode", folder, "-lntdll")

    # No registry has Windows PowerShell 5.1. A test that overrides powershell.exe as native gets 7 for it.
    shutil.copyfile(pwsh, system / "WindowsPowerShell/v1.0/powershell.exe")


def _compile(source: str, target: Path, *flags: str) -> None:
    target.unlink(missing_ok=True)  # it may be a hard link into micromamba's cache
    subprocess.run([COMPILER, "-O2", "-s", "-o", target, HERE / source, *flags], check=True)
