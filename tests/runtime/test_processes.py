"""Two processes over gloo, against one."""

import pytest
import torch
from safetensors.torch import load_file

from tests.runtime.running import DEVICE

pytestmark = [
    pytest.mark.slow,
    pytest.mark.linux,
    pytest.mark.skipif(DEVICE != "cpu", reason="needs two GPUs"),
]


@pytest.mark.parametrize(("parallel", "method"), [("ddp", "lora"), ("fsdp", "lora"), ("fsdp", "full")])
def test_two_processes_take_over_from_one_and_hand_back_with_the_same_losses(place, parallel, method):
    # An epoch's last step has one row, so a process has none; the others' micro-batches differ in number.
    options = {
        "method": method,
        "validation": 5,
        "batch_size": 5,
        "micro_batch_tokens": 70,
        "schedule": "constant",
        "warmup": 0,
    }
    place.train("one", max_steps=8, **options)
    place.train(max_steps=1, **options)
    run = place.train_in_processes(2, resume=True, max_steps=6, parallel=parallel, **options)
    assert (run.plan["processes"], run.plan["parallel"], len(run.of_kind("trained"))) == (2, parallel, 5)
    place.train(resume=True, max_steps=8, **options)
    for name in "loss", "validation_loss", "grad_norm", "tokens":
        ours, alone = ([line[name] for line in place.metrics(output)] for output in ("out", "one"))
        assert ours == pytest.approx(alone, rel=1e-4)
    results = [load_file(next((place.folder / output).glob("*.safetensors"))) for output in ("out", "one")]
    torch.testing.assert_close(*results, atol=1e-3, rtol=0.01)


def test_a_failure_in_the_second_process_is_named_and_the_first_writes_a_checkpoint(place):
    (file := place.folder / "r.py").write_text(
        "import os\nCALLS = iter([1, 1, 1, os.environ['RANK'] == '0'])\n"
        "def f(completions): return [len(text) for text in completions[:: next(CALLS)]]\n"
    )
    options = {"method": "grpo", "reward": (str(file),), "max_new_tokens": 4, "generations": 2}
    run = place.train_in_processes(2, passes=False, **options)
    assert all(each["cause"].startswith("in process 1, the reward `f`") for each in run.of_kind("finished"))
    assert [each["step"] for each in run.of_kind("saved")] == [2]


def test_the_processes_of_one_machine_listen_on_loopback_alone(place):
    (file := place.folder / "r.py").write_text(
        "import psutil\n"
        "def f(completions):\n"
        "    sockets = psutil.Process().net_connections() + psutil.Process().parent().net_connections()\n"
        "    ports = [each for each in sockets if each.status == 'LISTEN']\n"
        f"    with open({str(place.folder / 'addresses')!r}, 'a') as file:\n"
        "        print(*(each.laddr.ip for each in ports), file=file)\n"
        "    return [len(text) for text in completions]\n"
    )
    place.train_in_processes(
        2, method="grpo", reward=(str(file),), max_new_tokens=2, generations=2, max_steps=1
    )
    lines = [line.split() for line in (place.folder / "addresses").read_text().splitlines()]
    assert min(map(len, lines)) >= 2  # torchrun's store, and gloo
    assert {address for line in lines for address in line} <= {"127.0.0.1", "::1"}
