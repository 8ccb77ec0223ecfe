"""The `eval` command, with the real runtime on the CPU."""

import shlex
import sys

import pytest

from tests.stored.test_format_1 import copy_into
from trainready.core.home import Home
from trainready.env.store.generation import numbered

pytestmark = pytest.mark.linux


@pytest.mark.slow
def test_a_stored_run_is_compared_with_its_base(trainer):
    numbered(Home(trainer.home), 1).python.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    copy_into(trainer.folder)
    report = trainer.json("eval", "lora-run", "--data", "data.jsonl", "--max-new-tokens", 2, "--samples", 1)
    assert report["tuned"]["loss"] < report["base"]["loss"]
    assert len(report["samples"]) == 1 and len(report["overlap"]) == report["rows"]


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["lora-run"], "`eval` needs `--data`"),
        (["nothing", "--data", "data.jsonl"], "nothing does not exist"),
        (["lora-run", "--data", "held.jsonl"], "held.jsonl, which does not exist"),
    ],
)
def test_bad_input_is_refused_before_the_runtime_starts(trainer, arguments, problem):
    copy_into(trainer.folder)
    assert problem in trainer.run("eval", *arguments, status=2).stderr
