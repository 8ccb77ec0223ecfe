"""Fixtures for all tests.

A test that needs an installed environment takes one of two:

- `tiny_env` holds tiny wheels and a stand-in verifier. Use it for whatever the manager decides or writes.
- `installed` holds the real torch, verified by a real fine-tune. Use it only where torch has to compute.
"""

import gc
import importlib.util
import os
import shutil
import signal
import sys

import pytest
from filelock import FileLock
from hypothesis import settings

from tests.support import indexes, prepared, tiny_stack
from tests.support.bytecode import leave_bytecode_in_cache
from tests.support.cli import User
from tests.support.homes import copy_home
from trainready.packages.lock import lockfile

# These helpers assert too, and their failures should show the values.
pytest.register_assert_rewrite("tests.runtime.tiny", "tests.runtime.architectures", "tests.kernels.exact")

pytest_plugins = ["tests.support.skips"]
collect_ignore = ["wine"]  # run only when named, as .ci/run does

# Triton's mode must be set before any test module imports it. The tests of pure code also run without torch.
if importlib.util.find_spec("torch"):
    importlib.import_module("tests.support.triton_mode")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ["POWERSHELL_TELEMETRY_OPTOUT"] = "1"  # it also takes nearly half of each start

LONGEST_FILES = ("test_readme", "test_picture_names", "test_air_gap", "test_whole_job", "test_smoke")


@pytest.fixture
def user(tmp_path):
    """A user with an empty home."""
    return User.new(tmp_path)


@pytest.fixture(scope="session")
def tiny_wheels(tmp_path_factory):
    return indexes.wheelhouse(tmp_path_factory.mktemp("tiny-wheels"), tiny_stack.packages())


@pytest.fixture(scope="session")
def tiny_template(tmp_path_factory, tiny_wheels):
    """An install of the tiny wheels, which `tiny_env` copies."""
    user = User.offline(tmp_path_factory.mktemp("tiny-template"), tiny_wheels)
    user.run("install", "--yes", "--backend", "cpu")
    return user


@pytest.fixture
def tiny_env(tmp_path, tiny_template, tiny_wheels):
    """A user whose active environment holds the tiny wheels."""
    user = User.offline(tmp_path, tiny_wheels)
    copy_home(tiny_template, user, packages="copy")
    return user


@pytest.fixture(scope="session")
def real_lock():
    assert prepared.LOCK.exists(), "`sh ci/test.sh` prepares the wheels that these tests install"
    return lockfile.read(prepared.LOCK)


@pytest.fixture(scope="session")
def real_wheels(real_lock):
    return prepared.wheels()


@pytest.fixture(scope="session")
def offline_settings(real_wheels):
    """The variables under which an install takes the real wheels, with no network."""
    return {
        "PIP_FIND_LINKS": str(real_wheels),
        "PIP_NO_INDEX": "1",
        "UV_CACHE_DIR": str(prepared.CACHE),
    }


@pytest.fixture(scope="session")
def template(tmp_path_factory, offline_settings):
    """A real install, which `installed` copies. All of xdist's workers share it, so no test may change it."""
    shared = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        shared = shared.parent
    user = User.new(shared / "template", **offline_settings)
    with FileLock(shared / "template.lock"):
        if user.active() is None:
            user.run("install", "--yes", "--backend", "cpu")
            leave_bytecode_in_cache(user.site_packages(), prepared.CACHE)
    return user


@pytest.fixture
def installed(tmp_path, template, offline_settings):
    """A user whose active environment holds the real torch."""
    user = User.new(tmp_path, **offline_settings)
    copy_home(template, user, packages="link")
    yield user
    shutil.rmtree(user.home, ignore_errors=True)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Pauses the garbage collector, which would otherwise search millions of objects that all stay."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the marks
def pytest_collection_modifyitems(items):
    """Marks the tests that need the real wheels as slow, and starts the longest first."""
    for item in items:
        if "real_lock" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
    # Otherwise one worker could be left alone with a long test at the end.
    items.sort(key=lambda item: item.path.stem not in LONGEST_FILES)


def pytest_runtest_setup(item):
    if item.get_closest_marker("linux") and sys.platform != "linux":
        pytest.skip("needs Linux's /sys, signals or namespaces")
