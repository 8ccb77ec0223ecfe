"""Building packages from source. One test really compiles a small torch extension."""

import hashlib
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support import indexes
from tests.support.tiny_stack import library
from trainready.env.build.source_build import job_count

SETUP = """
import os
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

print("jobs:", os.environ["MAX_JOBS"], "flags:", os.environ["TWICE_FLAGS"])
setup(
    name="twice",
    version="1.0",
    install_requires=["torch==1.0"],  # which must not replace the installed one
    ext_modules=[CppExtension("twice", ["twice.cpp"], extra_compile_args=["-O0", "-g0"])],
    cmdclass={"build_ext": BuildExtension.with_options(use_ninja=False)},
)
"""
SOURCE = """
#include <Python.h>
#include <ATen/ops/add.h>
#include <torch/library.h>

at::Tensor twice(const at::Tensor& x) { return at::add(x, x); }
TORCH_LIBRARY(demo, library) { library.def("twice", &twice); }

static PyModuleDef module = {PyModuleDef_HEAD_INIT, "twice", nullptr, -1, nullptr};
PyMODINIT_FUNC PyInit_twice() { return PyModule_Create(&module); }
"""
RECIPE = """
[[recipe]]
id = "twice"
package = "twice"
origin = "https://sources.test/twice.tar.gz"
sha256 = "{sha256}"
systems = ["linux"]
backend = "cpu"
tools = ["{tool}"]
build_packages = ["packaging"]
env = {{ TWICE_FLAGS = "-j{{jobs}}" }}
job_mb = 900_000_000
status = "confirmed"
source = "this test"
checked = 2026-12-25
"""


EXTENSION = {"setup.py": SETUP, "twice.cpp": SOURCE}
PROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'


def project_with(backend):
    """Returns the files of a project that needs no compiler. `indexes.BACKEND` copies its ready wheel."""
    wheel = library("twice")
    return {"pyproject.toml": PROJECT, "backend.py": backend, wheel.filename: wheel.wheel()}


def offer(user, files, tool="sh", sha256=None):
    """Puts the sources on the user's mirror, and a recipe for them among the user's manifests."""
    members = {
        f"twice/{name}": content.encode() if isinstance(content, str) else content
        for name, content in files.items()
    }
    archive = user.folder / "mirror/sources.test/twice.tar.gz"
    archive.parent.mkdir()
    archive.write_bytes(indexes.tar(members, "w:gz"))
    (user.home / "manifests").mkdir()
    sha256 = sha256 or hashlib.sha256(archive.read_bytes()).hexdigest()
    (user.home / "manifests/twice.toml").write_text(RECIPE.format(sha256=sha256, tool=tool))
    return archive


@pytest.fixture
def builder(tiny_env):
    """A user whose index also has the recipe's `build_packages`."""
    tools = indexes.wheelhouse(tiny_env.folder / "tools", [library("packaging")])
    tiny_env.env["PIP_FIND_LINKS"] += f" {tools}"
    return tiny_env


@pytest.mark.parametrize(("gigabytes", "cores", "jobs"), [(8, 16, 1), (64, 32, 5), (512, 8, 8)])
def test_jobs_are_limited_by_memory(gigabytes, cores, jobs):
    assert job_count(9000, gigabytes * 10**9, cores) == jobs


@pytest.mark.slow
@pytest.mark.linux
def test_an_extension_is_compiled_against_the_installed_torch(installed):
    offer(installed, EXTENSION, tool="c++")
    torch = installed.json("install", "--with", "twice")["torch_version"]
    script = "import torch, twice; print(torch.__version__, torch.ops.demo.twice(torch.tensor(21)).item())"
    assert installed.run("run", "python", "-c", script).stdout == f"{torch} 42\n"
    (log,) = installed.home.glob("wheelhouse/built/twice-*/build.log")
    assert "jobs: 1 flags: -j1" in log.read_text()


@pytest.mark.slow
@pytest.mark.linux
def test_a_built_wheel_is_reused_by_the_next_generation(builder):
    archive = offer(builder, project_with(indexes.BACKEND))
    assert "Compiling" in builder.run("install", "--with", "twice").stderr
    archive.unlink()
    assert "Compiling" not in builder.run("install", "--force").stderr
    assert (builder.site_packages(3) / "twice/__init__.py").exists()


@pytest.mark.slow
@pytest.mark.linux
@pytest.mark.parametrize(
    ("trouble", "cause"),
    [
        ({"tool": "no-such-compiler"}, "twice cannot be compiled without no-such-compiler"),
        ({"sha256": "0" * 64}, "DO NOT MATCH THE HASHES"),
        ({}, "twice did not compile"),
    ],
)
def test_a_build_that_fails_is_named_and_costs_nothing(builder, trouble, cause):
    offer(builder, project_with("raise SystemExit('no such header')"), **trouble)
    assert cause in builder.run("install", "--with", "twice", status=1).stderr
    assert [path.name for path in (builder.home / "environments").iterdir()] == ["1"]


BUILDING = """
import os, pathlib, sys
from trainready.cli import guarded
from trainready.env.build.source_build import logged

command = ["sh", "-c", "sleep 600 & echo $!; wait"]
sys.exit(guarded(lambda: logged(command, dict(os.environ), pathlib.Path(), pathlib.Path("log"), print)))
"""


@pytest.mark.slow
@pytest.mark.linux
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP"])
def test_a_signal_to_the_manager_stops_the_compilers(tmp_path, name):
    command = ["env", "--default-signal", sys.executable, "-u", "-c", BUILDING]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as manager:
        compiler = psutil.Process(int(manager.stdout.readline()))
        os.kill(manager.pid, getattr(signal, name))
        assert manager.wait(30) == 130
    assert not compiler.is_running() or compiler.status() == psutil.STATUS_ZOMBIE
