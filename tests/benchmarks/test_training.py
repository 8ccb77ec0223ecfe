import subprocess
import sys

import pytest

from benchmarks import training


@pytest.mark.parametrize(
    "arguments", [["--timeout", "nan"], ["--timeout", "0"], ["--json", "no/such/folder.jsonl"]]
)
def test_bad_arguments_are_refused_before_anything_runs(arguments, tmp_path):
    command = [sys.executable, training.__file__, "cpu", *arguments]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout) == (2, "")
    assert arguments[0] in result.stderr.splitlines()[-1]


def test_a_contender_that_times_out_is_reported():
    result = training.Contender("ours", "cpu").run({}, 0.01)
    assert "failed: no result after 0.01 s; raise `--timeout`" in training.table_row("ours", result, {})
