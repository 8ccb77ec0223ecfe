import subprocess
import sys

import pytest

from tests.support.cli import REPOSITORY

TESTS = """
import pytest

@pytest.mark.skipif(True, reason="needs bubblewrap")
def test_marked(): ...

def test_called():
    pytest.skip("needs llama.cpp")

def test_hardware():
    pytest.skip("needs a GPU")
"""


@pytest.mark.parametrize(
    ("flags", "summary"), [([], "4 skipped in"), (["--forbid-skips"], "1 failed, 1 skipped, 2 errors in")]
)
def test_in_ci_only_a_missing_gpu_excuses_a_test(tmp_path, monkeypatch, flags, summary):
    (tmp_path / "test_tools.py").write_text(TESTS)
    (tmp_path / "test_module.py").write_text("import pytest; pytest.importorskip('no_such_module')")
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    command = [sys.executable, "-m", "pytest", "-p", "tests.support.skips", "--continue-on-collection-errors"]
    done = subprocess.run([*command, *flags], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert summary in done.stdout
