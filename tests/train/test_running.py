"""The command, from its flags to its exit status, with a stand-in for the runtime."""

import json
import os
import re
import shlex
import shutil
import signal
import sys

import psutil
import pytest
from msgspec.structs import replace

from tests.support.cli import COMMAND
from tests.train.parts import EVIDENCE
from trainready.core import documents
from trainready.core.errors import Command
from trainready.core.process import Exit
from trainready.env.store.evidence import Check
from trainready.train.crashes import explain, first_worker_failure
from trainready_runtime.core import ownership

pytestmark = [pytest.mark.slow, pytest.mark.linux]

TRAIN = ("train", "--model", "some/model", "--data", "data.jsonl", "--output", "runs/out")
PLAN = """\
Model   some/model (llama)
Path    fast: our kernels
Method  lora, rank 16, training 4,000 of 135,000 parameters
Trains  adapters on self_attn.q_proj
Data    24 examples from 25 rows, read as alpaca; chat template: built-in
Tokens  1,200, of which 300 are trained; the longest example has 90 of at most 90
Rows    2 truncated, 1 with no tokens to train on
Steps   3 with batch size 8; 1 epoch; learning rate 0.0002
Device  CPU, fp32
Memory  about 1.5 GiB of 8.0 GiB free; micro-batches of up to 2,048 tokens; nothing is computed twice
"""


def stored(user, name="runs/out/run.json"):
    return json.loads((user.folder / name).read_text())


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def scratch_folders(user):
    return list(user.home.glob("environments/1/scratch/run-*"))


def read_until(manager, text):
    assert any(text in line for line in manager.stderr), f"it ended without saying `{text}`"


def is_alive(user, rank=0):
    pid = stored(user, f"worker-{rank}.json")["pid"]
    return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


def test_a_run_is_shown_and_recorded(trainer):
    done, out = trainer.run(*TRAIN, TRITON_INTERPRET="1"), trainer.folder / "runs/out"
    assert re.sub(r"\d+ s left", "N s left", done.stderr) == (
        f"  reading the data\nwarning: 2 rows were cut\n{PLAN}Training\n"
        "  step 1/3, loss 6.0000, 1,500 tokens/s, 1.0 GiB, N s left\n"
        "  step 3/3, loss 2.0000, 1,500 tokens/s, 1.0 GiB\n"
    )
    assert f"3 steps: the loss went from 6.0000 to 2.0000.\nThe adapter is in {out}\n" in done.stdout
    assert done.stdout.endswith(
        f"  model = PeftModel.from_pretrained(base, '{out}')\n"
        f"  tokenizer = AutoTokenizer.from_pretrained('{out}')\n"
    )
    record, worker = stored(trainer), stored(trainer, "worker-0.json")
    assert (record["format"], record["status"], record["step"]) == (1, "finished", 3)
    assert record["command"] == f"trainready {' '.join(TRAIN)}"
    assert record["settings"] | {"processes": 1} == worker["job"]["settings"]
    assert record["settings"]["data"] == str(trainer.folder / "data.jsonl")
    assert worker["job"]["disabled"] == {"bf16": "an old CPU", "triton": "it crashed"}
    assert worker["job"]["scratch"].startswith(str(trainer.home)) and not scratch_folders(trainer)
    assert "TRITON_INTERPRET" not in worker["env"]
    assert stored(trainer, "runs/out/evidence.json") == stored(
        trainer, trainer.environment(1) / "evidence.json"
    )
    assert (out / "train.log").read_text() == "warning: 2 rows were cut\na library's chatter\n"
    assert (out / "loss.svg").read_text().count("<circle") == 3


def test_a_run_on_images_shows_them_and_loads_with_its_processor(trainer):
    options = ("--image-size", "600", "--columns", "image=front,image=back")
    shown = trainer.run(*TRAIN, *options, "--dry-run").stdout
    assert "  image   | [a.png]\n  masked  | <s>Ask" in shown
    assert "20 at `--image-size 512`, with 64 tokens each on average" in shown
    assert "  processor = AutoProcessor.from_pretrained(" in trainer.run(*TRAIN, *options).stdout


def test_a_dry_run_tells_trained_from_masked_and_writes_nothing(trainer):
    assert trainer.run(*TRAIN[:5], "--dry-run").stdout == (
        "data.jsonl, line 1: 9 tokens, 2 trained\n"
        "  masked  | <s>Ask\\n\n  masked  | \\x1b[2J\n  trained | Answer</s>\n\n"
        f"{PLAN}          1.0 GiB  weights\n          512 MiB  activations\n"
    )
    (trainer.folder / "c.yaml").write_text("dry-run: yes\nlr: 2e-4\nrank: 4\nrslora: true\nepochs: 2\n")
    document = trainer.json(*TRAIN, "--config", "c.yaml", "--rank", "8", "--no-rslora", "--max-steps", "5")
    assert (document["status"], document["samples"][0]["pieces"][1]) == ("planned", ["Answer</s>", True])
    wanted = {"learning_rate": 2e-4, "rank": 8, "rslora": False, "epochs": None, "max_steps": 5}
    assert wanted.items() <= stored(trainer, "worker-0.json")["job"]["settings"].items()
    assert not (trainer.folder / "runs").exists()
    capped = trainer.json(*TRAIN, "--dry-run", "--max-memory", "1GiB", "--epochs", "2", "--max-steps", "5")
    ignored = "`--max-steps 5` sets the length of the run, so `--epochs 2` is ignored"
    assert (document["warnings"].count(ignored), capped["warnings"].count(ignored)) == (0, 1)
    assert (document["fits"], capped["fits"]) == (True, False)


def test_an_early_failure_does_not_block_the_corrected_command(trainer):
    done = trainer.run(*TRAIN, FAULT="bad row", status=2)
    assert done.stderr.endswith("error: data.jsonl, line 3 is not JSON\n\nhint: mend that line\n")
    assert not (trainer.folder / "runs").exists()
    assert trainer.json(*TRAIN, FAULT="no memory", status=1)["error"]["hint"] == "pass `--method qlora`"
    assert (stored(trainer)["status"], stored(trainer)["cause"]) == ("failed", "out of memory")
    document = trainer.json(*TRAIN, "--method", "qlora")
    assert (document["status"], document["steps"], document["loss"]) == ("finished", 3, 2.0)


def test_overwriting_takes_a_flag_and_a_step_and_spares_the_users_files(trainer):
    trainer.run(*TRAIN)
    out = trainer.folder / "runs/out"
    theirs = {"README.md": b"notes", "config.json": b"mine", "checkpoints/best": b"copy"}
    more = ("vocab.txt", "wandb/run", "tensorboard/events", "checkpoints/step-000003-keep-v2/checkpoint.json")
    theirs |= dict.fromkeys((*more, "checkpoints/step-000003/notes.txt"), b"theirs")
    for name, content in theirs.items():
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_bytes(content)
    before = contents(out)
    assert "`--resume` to continue it or `--overwrite`" in trainer.run(*TRAIN, status=2).stderr
    trainer.run(*TRAIN, "--overwrite", FAULT="bad row", status=2)
    for fault, status in ("no memory", 1), ("bad reward", 2):
        assert (
            f"run in {out} is untouched"
            in trainer.run(*TRAIN, "--overwrite", FAULT=fault, status=status).stderr
        )
    with trainer.start(*TRAIN, "--overwrite", FAULT="slow first step") as manager:
        read_until(manager, "Training")
        manager.send_signal(signal.SIGINT)
        read_until(manager, "is untouched")
        manager.wait()
    inside = trainer.run(*TRAIN, "--overwrite", "--data", out / "README.md", status=2)
    assert "README.md is inside the folder that would be overwritten" in inside.stderr
    assert contents(out) == before
    trainer.run(*TRAIN, "--overwrite", "--seed", "7", "--max-steps", "2")
    after = contents(out)
    assert theirs.items() <= after.items()
    assert (after["adapter_model.safetensors"], after["metrics.jsonl"].count(b"\n")) == (b"7 2", 2)
    assert "checkpoints/step-000003/checkpoint.json" not in after


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_writes_a_checkpoint_and_the_run_resumes(trainer, number):
    out = trainer.folder / "runs/out"
    with trainer.start(*TRAIN, "--rank", "4", FAULT="slow") as manager:
        read_until(manager, "step 1/3")
        os.killpg(manager.pid, number)  # as a terminal does
        assert manager.stderr.read() == (
            "Writing a checkpoint after this step; a second Ctrl-C stops at once\n"
            "error: interrupted after step 1\n  The checkpoint of step 1 is kept.\n\n"
            f"hint: trainready train --output {out} --resume\n"
        )
    assert (manager.returncode, stored(trainer)["status"]) == (130, "interrupted")
    assert (out / "loss.svg").exists()
    assert "Resuming after step 1\n" in trainer.run("train", "--output", out, "--resume").stderr
    assert (stored(trainer)["status"], stored(trainer)["settings"]["rank"]) == ("finished", 4)


def test_a_hangup_with_nobody_reading_still_writes_the_checkpoint(trainer):
    default_hangup = ["env", "--default-signal=HUP", *COMMAND]
    with trainer.start(*TRAIN, FAULT="slow", command=default_hangup) as manager:
        read_until(manager, "step 1/3")
        manager.stderr.close()
        manager.send_signal(signal.SIGHUP)
    assert manager.returncode == 130
    assert (trainer.folder / "runs/out/checkpoints/step-000001").exists()


def test_a_signal_before_training_ends_it_and_leaves_nothing(trainer):
    with trainer.start(*TRAIN, FAULT="loading") as manager:
        read_until(manager, "reading the data")
        manager.send_signal(signal.SIGINT)
        read_until(manager, "error: interrupted before training began")
        manager.wait()
    assert manager.returncode == 130
    assert not (trainer.folder / "runs").exists() and not is_alive(trainer)


def test_a_second_signal_ends_torchrun_and_all_its_workers(trainer):
    with trainer.start(*TRAIN, "--processes", "2", FAULT="stuck", OMP_NUM_THREADS=None) as manager:
        read_until(manager, "step 1/3")
        manager.send_signal(signal.SIGINT)
        read_until(manager, "a second Ctrl-C")
        manager.send_signal(signal.SIGINT)
        assert "It has no checkpoint." in manager.stderr.read()
    assert manager.returncode == 130
    assert not is_alive(trainer, 0) and not is_alive(trainer, 1)
    env = stored(trainer, "worker-1.json")["env"]
    assert (env["WORLD_SIZE"], env["MASTER_ADDR"]) == ("2", "127.0.0.1")
    assert int(env["OMP_NUM_THREADS"]) == max(len(os.sched_getaffinity(0)) // 2, 1)


def test_a_folder_has_one_run_until_its_manager_is_killed(trainer):
    with trainer.start(*TRAIN, FAULT="stuck") as manager:
        read_until(manager, "step 1/3")
        assert "another run is at work" in trainer.run(*TRAIN, "--overwrite", status=2).stderr
        trainer.run(*TRAIN, "--dry-run")
        assert len(scratch_folders(trainer)) == 1
        manager.kill()
    assert "already holds a run" in trainer.run(*TRAIN, status=2).stderr
    assert trainer.json(*TRAIN, "--resume")["status"] == "finished"
    assert not scratch_folders(trainer)


def test_a_killed_runtime_is_explained(trainer):
    done = trainer.run(*TRAIN, FAULT="SIGKILL", status=1)
    assert "after step 2: the runtime was killed (SIGKILL), probably because memory ran out" in done.stderr
    assert "The checkpoint of step 2 is kept. To go on from it: trainready train --output" in done.stderr
    assert (stored(trainer)["status"], stored(trainer)["step"]) == ("failed", 2)


@pytest.mark.parametrize(
    ("fault", "state", "hint"),
    [
        ("nan", "It has no checkpoint. To start again from step 1", "the command above allows for that"),
        (
            "nan in the only checkpoint",
            "The checkpoint of step 2 is kept. It has diverged too. To start again",
            "allows for that",
        ),
        ("bad first update", "To try again", "the command above allows for that"),
        ("late", "The checkpoint of step 2 is kept. To go on from it", "`--method` needs the first command"),
    ],
)
def test_a_failure_gives_one_command_and_it_works(trainer, fault, state, hint):
    error = trainer.json(*TRAIN, FAULT=fault, status=1)["error"]
    said, _, command = error["details"].splitlines()[-1].partition(": trainready ")
    assert said == state and hint in error["hint"]
    trainer.run(*shlex.split(command))
    assert stored(trainer)["status"] == "finished"
    assert stored(trainer)["settings"]["learning_rate"] == (None if fault == "late" else 1e-4)


def test_a_ruined_run_ends_with_a_warning_and_a_cap_is_not_called_free(trainer):
    done = trainer.run(*TRAIN, "--json", "--max-memory", "8GiB", FAULT="rising")
    assert "of the 8.0 GiB that `--max-memory` allows;" in done.stderr
    notice, warning = json.loads(done.stdout)["warnings"]
    assert done.stderr.count(notice) == 1 and notice == "2 rows were cut"
    assert f"warning: {warning}\n" in (trainer.folder / "runs/out/train.log").read_text()
    assert "the loss rose from 6.0000 to 18.0000" in warning and done.stderr.endswith(f"{warning}\n")


def test_waiting_for_other_machines_is_said(trainer):
    (trainer.environment(1) / "bin/python").write_text("#!/bin/sh\n")  # no torchrun, so no port is opened
    done = trainer.run(*TRAIN, "--nodes", "3", "--rendezvous", "127.0.0.1:29500", status=1)
    assert done.stderr.startswith("  waiting for 2 more machines at 127.0.0.1:29500\n")


def test_a_workers_crash_is_found_in_torchruns_log():
    log = "E1225 torch/distributed/elastic/api.py:1002] failed (exitcode: -11) local_rank: 1 (pid: 7)\n"
    ending = first_worker_failure(Exit(1, f"chatter\n{log}ChildFailedError\n"))
    assert explain(ending) == ("the runtime crashed (SIGSEGV)", Command("doctor", "--deep"))


def test_a_finished_run_goes_on_only_for_more_steps(trainer):
    trainer.run(*TRAIN, "--resume")
    before = contents(trainer.folder / "runs")
    assert "has finished its 3 steps" in trainer.run(*TRAIN, "--resume").stderr
    trainer.run(*TRAIN, "--resume", "--max-steps", "9", FAULT="no memory", status=1)
    after = contents(trainer.folder / "runs")
    assert {name for name in after if after[name] != before[name]} == {
        "out/train.log",
        f"out/{ownership.RECORD}",
    }
    assert trainer.json(*TRAIN, "--resume", "--max-steps", "4")["loss"] == 1.5


def change_record(trainer, name, **change):
    path = trainer.environment(1) / name
    path.write_text(json.dumps(stored(trainer, path) | change))


def test_an_unverified_environment_names_the_next_command(trainer):
    change_record(trainer, "evidence.json", passed=False)
    assert trainer.json(*TRAIN, status=1)["error"]["hint"] == "trainready verify"
    assert not (trainer.folder / "runs").exists()


def test_an_environment_that_another_version_made_trains(trainer):
    change_record(trainer, "environment.json", runtime="old")
    assert trainer.json(*TRAIN)["status"] == "finished"


def test_a_run_that_has_lost_its_checkpoints_is_not_trained_again(trainer):
    out = trainer.folder / "runs/out"
    for fault, status in (None, 0), ("SIGKILL", 1):
        trainer.run(*TRAIN, "--overwrite", FAULT=fault, status=status)
        shutil.rmtree(out / "checkpoints")
        before = contents(out)
        for how in "--json", "--dry-run":
            refused = trainer.run(*TRAIN, "--resume", "--max-steps", "4", how, status=2)
            assert "cannot be resumed" in refused.stderr
        assert contents(out) == before


def test_a_file_in_the_way_is_named_before_the_runtime_starts(trainer):
    trainer.run(*TRAIN)
    out = trainer.folder / "runs/out"
    (trainer.folder / "worker-0.json").unlink()
    for name, flags in {
        "config.json": ("--overwrite", "--method", "full"),
        "checkpoints/step-000003/adapter_model.safetensors": ("--overwrite",),
        "adapter_model.safetensors": ("--resume", "--max-steps", "4"),
        "loss.svg": ("--overwrite",),
    }.items():
        (out / name).write_text("the user's")
        before = contents(out)
        assert name in trainer.json(*TRAIN, *flags, status=2)["error"]["message"]
        assert contents(out) == before and not (trainer.folder / "worker-0.json").exists()
        (out / name).unlink()
    trainer.run(*TRAIN, "--overwrite")


def test_a_silent_runtime_is_reported(trainer):
    script = (
        "import sys, trainready.cli as c, trainready.train.silence as s; s.SECONDS = 0.2; sys.exit(c.main())"
    )
    with trainer.start(*TRAIN, FAULT="loading", command=[sys.executable, "-c", script]) as manager:
        read_until(manager, "training has made no progress")
        manager.send_signal(signal.SIGINT)
        manager.stderr.read()


def test_only_grpo_is_refused_where_generation_failed_its_check(trainer):
    evidence = replace(EVIDENCE, checks=(Check("generation", "failed", detail="wrong tokens"),))
    documents.write(trainer.home / "environments/1/evidence.json", evidence)
    (trainer.folder / "rewards.py").write_text("def reward(completions, **_):\n    return [0.0]\n")
    refused = trainer.run(*TRAIN, "--method", "grpo", "--reward", "rewards.py:reward", status=1)
    assert "`generation` failed here: wrong tokens" in refused.stderr
    assert "trainready verify" in refused.stderr
    assert not (trainer.folder / "runs/out/run.json").exists()
    trainer.run(*TRAIN)
