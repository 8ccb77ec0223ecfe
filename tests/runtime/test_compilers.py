"""What `doctor` and the smoke test say when Triton on Windows cannot compile its C module."""

import subprocess

import pytest

from trainready_runtime.core.compilers import INTEL_BACKEND, ROCM_CLANG, TINY_CC, remedy
from trainready_runtime.core.variables import settle
from trainready_runtime.verify.kernels import windows_compiler_fault

FAILED = subprocess.CalledProcessError(1, ["tcc.exe", "hip_utils.c"])


def site_with(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


@pytest.mark.parametrize(
    ("files", "env", "words"),
    [
        ([ROCM_CLANG, TINY_CC], {}, "set CC to"),
        ([ROCM_CLANG], {}, "install Visual Studio's C++ build tools"),
        ([TINY_CC], {"CC": "no-such-compiler"}, "correct or unset CC"),
        ([f"{INTEL_BACKEND}/driver.py"], {}, "Level Zero SDK"),
    ],
)
def test_a_missing_compiler_is_named_with_its_remedy(tmp_path, files, env, words):
    site = site_with(tmp_path, files)
    assert words in remedy(site, env)
    assert words in windows_compiler_fault(FAILED, site, env)


def test_nvidia_needs_nothing_but_the_tinycc_that_triton_brings(tmp_path):
    assert remedy(site_with(tmp_path, [TINY_CC]), {}) is None


def test_if_tinycc_fails_too_visual_studio_is_named(tmp_path):
    site = site_with(tmp_path, [ROCM_CLANG, TINY_CC])
    theirs = {"CC": str(site / TINY_CC)}
    ours = settle(theirs, {}, (), {})
    assert remedy(site, ours) is None
    assert "install Visual Studio" in windows_compiler_fault(FAILED, site, ours)
    assert "unset CC" in windows_compiler_fault(FAILED, site, theirs)
    assert windows_compiler_fault(RuntimeError("out of resources"), site, ours) is None
