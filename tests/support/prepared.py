"""The paths of the environment that `ci/test.sh` installs, and two steps of that script."""

import compileall
import os
import subprocess
import sys
from contextlib import suppress

from msgspec.structs import replace

from tests.support.bytecode import leave_bytecode_in_cache, lend_bytecode
from tests.support.cli import REPOSITORY
from trainready.env.inspect.contents import site_packages
from trainready.packages.lock import lockfile
from trainready.packages.sources.network import local_path

FOLDER = (REPOSITORY / ".test").resolve()  # git worktrees may share one through a link
HOME = FOLDER / "home"
LOCK, CACHE = HOME / "current/pylock.toml", HOME / "uv-cache"
VENV_LOCK, SITE = FOLDER / "pylock.toml", site_packages(REPOSITORY / ".venv")
# What the tests import in many environments, and a smoke fine-tune does not.
OFTEN_IMPORTED = "import setuptools.build_meta, torch.utils.cpp_extension"


def wheels():
    """Returns a folder with every wheel of the environment. Its path is fixed, so uv's cache knows them."""
    folder = FOLDER / f"wheels-{(HOME / 'current').resolve().name}"
    folder.mkdir(exist_ok=True)
    for file in lockfile.read(LOCK).files:
        link = folder / file.filename
        if not os.path.lexists(link):
            with suppress(FileExistsError):
                link.symlink_to(local_path(file.url) or HOME / "wheelhouse" / file.filename)
    return folder


def write_lock():
    """Writes the lock for .venv. It names the same paths as the tests do, so uv unpacks each wheel once."""
    lock, folder = lockfile.read(LOCK), wheels()
    files = tuple(replace(file, url=(folder / file.filename).as_uri()) for file in lock.files)
    VENV_LOCK.write_text(lockfile.dumps(replace(lock, files=files)))


def spread_bytecode():
    """Links the first smoke fine-tune's bytecode into .venv, and from there into uv's cache."""
    lend_bytecode(site_packages(HOME / "current"), SITE)
    compileall.compile_dir(SITE / "pip", quiet=1)
    subprocess.run([sys.executable, "-c", OFTEN_IMPORTED], capture_output=True, check=False)
    for site in SITE, *map(site_packages, HOME.glob("managers/*")):
        leave_bytecode_in_cache(site, CACHE)


if __name__ == "__main__":
    {"lock": write_lock, "bytecode": spread_bytecode}[sys.argv[1]]()
