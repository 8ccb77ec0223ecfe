"""The warnings and progress lines that come from a run's metrics."""

import pytest

from trainready.cli.render.train_progress import step_line, validation_line
from trainready.train.diagnostics import loss_warnings


@pytest.mark.parametrize(
    ("values", "starts"),
    [
        ({"loss": [2, 2.6, 1.9, 2.4]}, []),
        ({"loss": [0.01, 0.2]}, []),
        ({"loss": [2, 9, 8, 7]}, ["the loss rose from 2.0000 to 7.0000"]),
        ({"loss": [2, 0.1], "validation_loss": [2, 1, 4]}, ["the validation loss rose"]),
        ({"loss": [0, 1], "reward": [0, 1], "tied": [0.5, 1], "unfinished": [0, 0]}, []),
        (
            {"reward": [0, 0], "tied": [1, 0.9], "unfinished": [1, 1]},
            ["for 95% of the prompts", "100% of the completions"],
        ),
    ],
)
def test_a_useless_run_gets_a_warning(values, starts):
    said = loss_warnings({name: list(enumerate(each, 1)) for name, each in values.items()})
    assert all(warning.startswith(start) for warning, start in zip(said, starts, strict=True))


def test_dpos_lines_show_its_accuracy_in_80_columns():
    values = {"loss": 0.6931, "accuracy": 0.75}
    metrics = {"step": 100, "tokens_per_second": 2058, "peak_memory_bytes": 2**30, **values}
    metrics |= {f"{when}validation_{name}": x for when in ("", "initial_") for name, x in values.items()}
    line = step_line(metrics, 400, 600)
    assert line.startswith("step 100/400, loss 0.6931, accuracy 75%, ") and len(line) <= 78
    for step in 0, 100:
        assert validation_line(metrics, step, 400) == f"step {step}/400, validation loss 0.6931, accuracy 75%"
