"""The whole mechanism, on a small torch extension that is really compiled."""

import hashlib
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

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


def offer(user, source=SOURCE, tool="c++", sha256=None):
    (user.folder / "twice").mkdir()
    (user.folder / "twice/setup.py").write_text(SETUP)
    (user.folder / "twice/twice.cpp").write_text(source)
    archive = user.folder / "mirror/sources.test/twice.tar.gz"
    shutil.make_archive(archive.parent / "twice", "gztar", user.folder, "twice")
    (user.home / "manifests").mkdir()
    sha256 = sha256 or hashlib.sha256(archive.read_bytes()).hexdigest()
    (user.home / "manifests/twice.toml").write_text(RECIPE.format(sha256=sha256, tool=tool))
    return archive


@pytest.mark.parametrize(("gigabytes", "cores", "jobs"), [(8, 16, 1), (64, 32, 5), (512, 8, 8)])
def test_jobs_are_limited_by_memory(gigabytes, cores, jobs):
    assert job_count(9000, gigabytes * 10**9, cores) == jobs


@pytest.mark.slow
@pytest.mark.linux
def test_an_extension_is_compiled_once_against_the_installed_torch(quick):
    archive = offer(quick)
    torch = quick.json("install", "--with", "twice")["torch_version"]
    script = "import torch, twice; print(torch.__version__, torch.ops.demo.twice(torch.tensor(21)).item())"
    assert quick.run("run", "python", "-c", script).stdout == f"{torch} 42\n"
    (log,) = quick.home.glob("wheelhouse/built/twice-*/build.log")
    assert "jobs: 1 flags: -j1" in log.read_text()

    archive.unlink()
    assert "Compiling" not in quick.run("install", "--force").stderr
    assert list(quick.site_packages(3).glob("twice.*.so"))


@pytest.mark.slow
@pytest.mark.linux
@pytest.mark.parametrize(
    ("trouble", "cause"),
    [
        ({"tool": "no-such-compiler"}, "twice cannot be compiled without no-such-compiler"),
        ({"sha256": "0" * 64}, "DO NOT MATCH THE HASHES"),
        ({"source": "this is not C++"}, "twice did not compile"),
    ],
)
def test_a_build_that_fails_is_named_and_costs_nothing(quick, trouble, cause):
    offer(quick, **trouble)
    assert cause in quick.run("install", "--with", "twice", status=1).stderr
    assert [path.name for path in (quick.home / "environments").iterdir()] == ["1"]


BUILDING = """
import os, pathlib, sys
from trainready.cli import guarded
from trainready.env.build.source_build import logged

command = ["sh", "-c", "sleep 600 & echo $!; wait"]
sys.exit(guarded(lambda: logged(command, dict(os.environ), pathlib.Path(), pathlib.Path("log"), print)))
"""


@pytest.mark.linux
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP"])
def test_a_signal_to_the_manager_stops_the_compilers(tmp_path, name):
    command = ["env", "--default-signal", sys.executable, "-u", "-c", BUILDING]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as manager:
        compiler = psutil.Process(int(manager.stdout.readline()))
        os.kill(manager.pid, getattr(signal, name))
        assert manager.wait(30) == 130
    assert not compiler.is_running() or compiler.status() == psutil.STATUS_ZOMBIE
