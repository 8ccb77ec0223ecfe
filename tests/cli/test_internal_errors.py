import json

import pytest

from trainready.cli import guarded
from trainready.core.errors import runtime_failure
from trainready_runtime.core.errors import as_failure


def raised(error, module="trainready_runtime.train.trainer"):
    """The error, with a traceback that ends in that module."""
    with pytest.raises(type(error)) as caught:
        exec("raise error", {"__name__": module, "error": error})
    return caught.value


@pytest.mark.parametrize(
    ("error", "module", "in_training", "in_verification"),
    [
        (KeyError("rank"), "trainready_runtime.train.trainer", "internal", "internal"),
        (TypeError("'str' object is not callable"), "jinja2.runtime", "internal", "internal"),
        (
            ImportError("no name", name="trainready_runtime.data"),
            "trainready_runtime",
            "internal",
            "internal",
        ),
        (
            RuntimeError("mat1 and mat2 shapes cannot be multiplied"),
            "trainready_runtime",
            "internal",
            "build",
        ),
        (AssertionError("no device"), "torch.cuda", "internal", "build"),
        (RuntimeError("HIP error: invalid device function"), "trainready_runtime", "build", "build"),
        (AttributeError("module 'torch' has no attribute 'accelerator'"), "peft", "build", "build"),
        (ValueError("unknown target"), "triton.compiler", "build", "build"),
        (OSError("libcudart.so: cannot open shared object file"), "ctypes", "build", "build"),
        (RuntimeError("CUDA out of memory"), "torch.nn", "machine", "machine"),
    ],
)
def test_whose_fault_an_exception_is(error, module, in_training, in_verification):
    assert as_failure(raised(error, module)).blame == in_training
    assert as_failure(raised(error, module), verifying=True).blame == in_verification


def test_a_bug_in_the_runtime_says_how_to_report_it():
    error = runtime_failure("KeyError: 'rank'", "internal")
    assert (error.message, error.exit_status) == ("internal error: KeyError: 'rank'", 1)
    assert "trainready doctor --report" in error.hint
    assert runtime_failure("no such column", "input").exit_status == 2


def test_a_bug_in_the_manager_is_an_error_with_its_traceback_in_the_log(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TRAINREADY_HOME", str(tmp_path))
    assert guarded(lambda: {}["rank"], as_json=True) == 1
    printed = capsys.readouterr()
    assert json.loads(printed.out)["error"]["message"] == "internal error: KeyError: 'rank'"
    assert "trainready doctor --report" in printed.err
    assert "Traceback" not in printed.err
    assert "Traceback" in (tmp_path / "trainready.log").read_text()
