"""An install takes the tested versions of the libraries, and moves one only where it must."""

import ast
import importlib.metadata
import shutil
import sys

import pytest
import tomli
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import indexes
from tests.support.cli import REPOSITORY
from tests.support.indexes import Package
from tests.support.planning import manifests
from trainready.hardware.manifests import load_manifests
from trainready.packages.formats.project import project

PYTHON = "{}.{}".format(*sys.version_info)
TESTED = manifests().tested_versions(PYTHON)


def test_the_tests_run_on_exactly_the_tested_versions(real_lock):
    assert {name: importlib.metadata.version(name) for name in TESTED} == TESTED
    assert {name: real_lock.versions.get(name) for name in TESTED} == TESTED


@pytest.mark.parametrize("python", manifests().base.pythons)
def test_each_python_has_a_tested_version_inside_each_supported_range(python):
    tested = manifests().tested_versions(python)
    for need in map(Requirement, manifests().base.packages):
        assert need.name == "pip" or tested[need.name] in need.specifier


def test_every_library_that_the_runtime_imports_has_a_tested_version():
    modules = set()
    for path in (REPOSITORY / "src/trainready_runtime").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                modules |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module.partition(".")[0])
    pinned_by_the_build = {"torch", "triton", "bitsandbytes"}
    modules -= {*sys.stdlib_module_names, *pinned_by_the_build, "trainready_runtime", "trainready_kernels"}
    packages = {"pillow" if module == "PIL" else canonicalize_name(module) for module in modules}
    assert packages - TESTED.keys() == set()


@pytest.fixture
def candidate(world):
    """The default index has an older, the tested and a newer transformers."""
    candidate = world.plan("rx7900xtx-linux-debian-hipconfig-5-7").candidates[0]
    world.stock(candidate)
    releases = [Package("transformers", version) for version in (TESTED["transformers"], "5.999")]
    indexes.publish(world.default, releases, hashes=True, metadata=True)
    return candidate


@pytest.mark.slow
@pytest.mark.linux
@pytest.mark.parametrize("setting", [None, "PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS"])
def test_neither_a_newer_release_nor_a_stale_source_displaces_the_tested_version(world, candidate, setting):
    stale = indexes.publish(world.folder / "stale", [Package("transformers", "5.17.0")])
    if setting:
        world.set(**{setting: (stale / "files" if setting == "PIP_FIND_LINKS" else stale).as_uri()})
    lock = world.lock(candidate)
    assert lock.versions["transformers"] == candidate.tested[lock.python]["transformers"]


@pytest.mark.slow
@pytest.mark.linux
def test_a_package_that_needs_another_version_moves_it_within_the_supported_range(world, candidate):
    packages = [Package("addon", "1.0", ["transformers>5.998"]), Package("transformers", "6.0")]
    indexes.publish(world.default, packages, hashes=True, metadata=True)
    lock = world.lock(candidate, ["addon"])
    assert lock.versions["transformers"] == "5.999"
    assert f"transformers 5.999 (tested: {TESTED['transformers']})" in candidate.untested(
        PYTHON, lock.versions
    )


@pytest.mark.slow
@pytest.mark.linux
def test_a_tested_version_with_no_wheel_for_this_machine_gives_way(world, candidate):
    elsewhere = Package("numpy", TESTED["numpy"], tag="py3-none-win_amd64")
    indexes.publish(world.default, [elsewhere], hashes=True, metadata=True)
    assert world.lock(candidate).versions["numpy"] == "1.26"


@pytest.mark.parametrize("python", ["3.10", "3.12"])
def test_a_project_exported_without_a_lock_holds_the_tested_versions(world, python):
    plan = world.plan("rx7900xtx-linux-debian-hipconfig-5-7")
    candidate = next(each for each in plan.candidates if python in each.pythons)
    settings = tomli.loads(project(candidate, plan.machine.system, python, {}))["tool"]["uv"]
    assert dict(line.split("==") for line in settings["constraint-dependencies"]) == (
        manifests().tested_versions(python)
    )


@pytest.mark.linux
def test_the_updater_proposes_the_newest_release_within_the_supported_range(world):
    shutil.copytree(REPOSITORY / "manifests", folder := world.folder / "manifests")
    pinned = [Package(*line.split("==")) for row in manifests().tested for line in row.packages]
    newer = [Package("transformers", "5.999"), Package("transformers", "6.0"), Package("pip", "1.0")]
    indexes.publish(world.default, [*pinned, *newer], hashes=True, metadata=True)
    stale = indexes.publish(world.folder / "stale", [Package("transformers", TESTED["transformers"])])
    world.user.run(
        *("--only=libraries", "--write", "--manifests", folder),
        command=[sys.executable, REPOSITORY / "ci/update_manifests.py"],
        PIP_EXTRA_INDEX_URL=stale.as_uri(),
    )
    expected = manifests().tested_versions("3.12") | {"transformers": "5.999"}
    assert load_manifests(folder).tested_versions("3.12") == expected
