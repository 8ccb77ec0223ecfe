import contextlib
import gc
import importlib.util
import os
import shutil
import signal
import sys

import pytest
from hypothesis import settings

from tests.support import prepared
from tests.support.bytecode import leave_bytecode_in_cache
from tests.support.cli import REPOSITORY, User
from tests.support.copies import mirror
from trainready.packages.lock import lockfile

# Triton's mode must be set before any test module imports it. The tests of pure code also run without torch.
if importlib.util.find_spec("torch"):
    importlib.import_module("tests.support.triton_mode")

collect_ignore = ["wine"]  # run only when named, as .ci/run does

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ["POWERSHELL_TELEMETRY_OPTOUT"] = "1"  # it is also nearly half of each start


@pytest.fixture
def user(tmp_path):
    return User.new(tmp_path)


@pytest.fixture(scope="session")
def real_lock():
    assert prepared.LOCK.exists(), "`sh ci/test.sh` prepares the wheels that these tests install"
    return lockfile.read(prepared.LOCK)


@pytest.fixture(scope="session")
def real_wheels(real_lock):
    return prepared.wheels()


@pytest.fixture(scope="session")
def offline_settings(real_wheels):
    return {
        "PIP_FIND_LINKS": str(real_wheels),
        "PIP_NO_INDEX": "1",
        "UV_CACHE_DIR": str(prepared.CACHE),
    }


@pytest.fixture(scope="session")
def template(tmp_path_factory, offline_settings):
    """A real install, verified. Tests take copies of it."""
    user = User.new(tmp_path_factory.mktemp("template"), **offline_settings)
    user.run("install", "--yes", "--backend", "cpu")
    leave_bytecode_in_cache(user.site_packages(1), prepared.CACHE)
    return user


@pytest.fixture
def installed(tmp_path, template, offline_settings):
    user = User.new(tmp_path, **offline_settings)
    shutil.copytree(template.home, user.home, symlinks=True, ignore=shutil.ignore_patterns("site-packages"))
    # Putting the last test's packages right is several times quicker than deleting and linking them all.
    original, used = template.site_packages(1), template.folder / "used"
    site = user.home / original.relative_to(template.home)
    mirror(original, used)
    used.rename(site)
    (user.home / "current").unlink()
    (user.home / "current").symlink_to(user.environment(1))
    old, new = os.fsencode(template.home), os.fsencode(user.home)
    for path in [user.environment(1) / "variables", *(user.environment(1) / "bin").iterdir()]:
        if not path.is_symlink() and old in (content := path.read_bytes()):
            path.write_bytes(content.replace(old, new))
    yield user
    with contextlib.suppress(OSError):
        site.rename(used)
    shutil.rmtree(user.home, ignore_errors=True)


@pytest.fixture
def quick_command(template):
    return [sys.executable, str(REPOSITORY / "tests/support/quick_manager.py"), str(template.home)]


@pytest.fixture
def quick(installed, quick_command):
    """`installed`, whose new generations borrow the template's proof where they have its packages."""
    installed.command = quick_command
    return installed


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """It imports millions of objects that all stay, and each search for garbage would go through them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """The longest first, so that no worker is left alone with one at the end."""
    longest = ("end_to_end", "air_gap", "whole_job", "test_smoke")
    items.sort(key=lambda item: not any(name in item.nodeid.partition("::")[0] for name in longest))


def pytest_runtest_setup(item):
    if item.get_closest_marker("linux") and sys.platform != "linux":
        pytest.skip("stands on Linux's /sys, signals or namespaces")
