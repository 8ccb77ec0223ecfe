"""`trainready train` in a real environment. test_readme.py trains a real model, and serves it."""

import json
import re
import shlex
import signal
import time

import pytest
import torch

from tests.runtime.jobs import Place, save_tiny_model, sums

pytestmark = [pytest.mark.slow, pytest.mark.linux]


@pytest.fixture(autouse=True)
def one_thread(installed):
    """Uses one thread here and in the command, since the rounding of a sum depends on how it is split."""
    installed.env["OMP_NUM_THREADS"] = "1"
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def test_a_killed_run_resumes_with_the_losses_of_an_unbroken_one(installed):
    place = Place(installed.folder, save_tiny_model(installed.folder / "model"))
    out = installed.folder / "out"
    place.train("unbroken", max_steps=120)
    flags = shlex.split("--output out --max-steps 120 --lr 3e-3 --precision fp32 --rank 4 --save-every 7")
    with installed.start("train", "--model", place.model, "--data", place.data(sums(21)), *flags) as command:
        while command.poll() is None and not (out / "checkpoints/step-000014").exists():
            time.sleep(0.005)
        command.kill()
        assert command.wait() == -signal.SIGKILL, command.stderr.read()
    assert json.loads((out / "run.json").read_text())["status"] == "running"
    done = installed.run("train", "--output", "out", "--resume")
    assert 14 <= int(re.search(r"Resuming after step (\d+)", done.stderr)[1]) < 120
    assert place.losses() == place.losses("unbroken")
    assert json.loads((out / "run.json").read_text())["status"] == "finished"
    assert json.loads((out / "evidence.json").read_text())["passed"]
    assert "<polyline" in (out / "loss.svg").read_text()
