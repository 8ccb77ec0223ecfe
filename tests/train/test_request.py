"""What is checked and decided before the runtime starts."""

from dataclasses import replace
from pathlib import Path

import msgspec
import pytest

from tests.support.cli import machine_file
from tests.train.parts import record_for
from trainready.core import documents
from trainready.core.errors import BadInput
from trainready.core.home import Home
from trainready.env.store.generation import numbered
from trainready.hardware.detect import detect
from trainready.hardware.manifests import load_manifests
from trainready.hardware.snapshot import read_snapshot
from trainready.resolve.request import Request
from trainready.train import launch
from trainready.train.folder import Folder, RunRecord
from trainready.train.options import SPECS, checked
from trainready.train.request import make_request, require_ours
from trainready_runtime.core.settings import Settings

BASICS = {"model": "some/model", "data": "some/data", "output": "out"}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    Path("model").mkdir()
    for name in ("data.csv", "rewards.py"):
        Path(name).touch()


def store(status="interrupted", **settings):
    record = RunRecord(
        status=status, step=6, attempt="a", settings=make_request(BASICS | settings).settings,
        plan={"epochs": 2.0}, created="", started="", command="", version="",
    )  # fmt: skip
    Path("out").mkdir()
    documents.write(Path("out/run.json"), record)


def test_local_paths_become_absolute_and_hub_names_stay(tmp_path):
    local = {"model": "model/", "validation_data": "~/data.csv", "reward": ("rewards.py:short", "exact")}
    settings = make_request(BASICS | local | {"method": "grpo"}).settings
    assert (settings.model, settings.data) == (str(tmp_path / "model"), "some/data")
    assert (settings.validation_data, settings.output) == (str(tmp_path / "data.csv"), str(tmp_path / "out"))
    assert settings.reward == (f"{tmp_path / 'rewards.py'}:short", "exact")


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"data": "absent.jsonl"}, "absent.jsonl, which does not exist"),
        ({"model": "./absent"}, "absent, which does not exist"),
        ({"model": "data.csv"}, "`--model` names a file"),
        ({"chat_template": "absent"}, "`--chat-template` names"),
        ({"method": "grpo", "reward": ("absent.py:f",)}, "absent.py, which does not exist"),
        ({"method": "grpo"}, "needs a reward"),
        ({"method": "kto", "batch_size": 1}, "compares the rows of a step"),
        ({"method": "dpo", "add_tokens": ("<a>",)}, "does not use `--add-tokens`"),
        ({"method": "orpo", "undesirable_weight": 2.0}, "does not use `--undesirable-weight`"),
        ({"data_weights": (1.0, 1.0)}, "has 2 weights for 1 source"),
        ({"reward": ("exact",)}, "`--method lora` does not use `--reward`"),
        ({"method": "full", "rank": 16, "four_bit": True}, "does not use `--rank` and `--four-bit`"),
        ({"method": "qlora", "parallel": "fsdp"}, "cannot be combined with `--method qlora`"),
        ({"optimizer": "adamw-8bit", "parallel": "fsdp"}, "cannot be combined with `--optimizer adamw-8bit`"),
        (
            {"method": "grpo", "reward": ("exact",), "image_size": 512},
            "`--method grpo` cannot train on images",
        ),
        ({"fp8": True, "method": "full"}, "`--fp8` cannot be combined with `--method full`"),
        ({"fp8": True, "method": "qlora", "dropout": 0.1}, "with `--method qlora` and `--dropout`"),
        ({"fp8": True, "four_bit": True, "precision": "fp16"}, "with `--four-bit` and `--precision fp16`"),
        ({"output": "caf\udce9/out"}, "`--output` is not valid UTF-8: "),
        ({"nodes": 2}, "needs a rendezvous"),
        ({"nodes": 2, "rendezvous": "node0"}, "takes HOST:PORT"),
        ({"node_rank": 1}, "is not below `--nodes 1`"),
        ({"processes": 4, "batch_size": 2}, "4 processes cannot share a batch of 2"),
        ({"validation": 0.1, "validation_data": "data.csv"}, "cannot be combined with `--validation-data`"),
        ({"validation": 1.5}, "neither a fraction nor a count"),
        ({"resume": True, "overwrite": True}, "does not go with `--overwrite`"),
        ({"model": "model", "output": "model/tuned"}, "inside the model's own folder"),
        (
            {"model": "", "data": "", "resume": True},
            "no run to resume, so `train` needs `--model` and `--data`",
        ),
    ],
)
def test_what_cannot_work_is_refused(given, words):
    with pytest.raises(BadInput) as caught:
        make_request(BASICS | given)
    assert words in caught.value.message


def test_resume_asks_only_for_the_runs_folder():
    with pytest.raises(BadInput, match=r"^`--resume` needs `--output`"):
        make_request({"resume": True})


def test_a_folder_of_the_users_is_never_ours():
    request = make_request(BASICS | {"output": ".", "overwrite": True})
    with pytest.raises(BadInput, match="is not empty, and holds no run"):
        require_ours(request, request.folder)


def test_resuming_starts_from_the_stored_settings_and_keeps_the_fixed_ones(tmp_path):
    store(rank=4, max_steps=9, targets=("q_proj",))
    Path("out").rename("moved")
    request = make_request({"output": "moved", "resume": True, "epochs": 3.0})
    assert request.settings == replace(
        request.earlier.settings, output=str(tmp_path / "moved"), epochs=3.0, max_steps=None
    )
    assert (request.settings.rank, request.settings.targets) == (4, ("q_proj",))
    with pytest.raises(BadInput, match="cannot change this: `--seed` was 0 and `--rank` was 4"):
        make_request({"output": "moved", "resume": True, "rank": 8, "seed": 1})


def test_a_finished_run_is_done_unless_more_is_asked():
    store("finished")
    asked = [{}, {"max_steps": 6}, {"epochs": 2.0}, {"max_steps": 7}, {"epochs": 2.5}]
    assert [make_request(BASICS | more | {"resume": True}).is_done for more in asked] == [1, 1, 1, 0, 0]


def test_a_newer_run_is_left_alone():
    Path("out").mkdir()
    Path("out/run.json").write_text('{"format": 2}')
    with pytest.raises(Exception, match="it has format 2") as caught:
        make_request(BASICS | {"resume": True})
    assert caught.value.exit_status == 2


def test_another_machine_joins_the_rendezvous_and_has_no_folder(trainer):
    generation = numbered(Home(trainer.home), 1)
    store()
    request = make_request(BASICS | {"nodes": 2, "node_rank": 1, "rendezvous": "node0:29500"})
    command = launch.train_command(generation, Path("job.json"), request.settings, 1)
    assert {"--nnodes=2", "--node-rank=1", "--master-addr=node0", "--master-port=29500"} <= set(command)
    assert request.folder is None
    assert request.resume_argv(["train", "--overwrite", "--nodes=2"]) == ["train", "--nodes=2", "--resume"]


@pytest.mark.parametrize(
    ("given", "device", "gpus", "system", "count", "notice"),
    [
        ({}, "rocm", 4, "linux", 4, ""),
        ({}, "mps", 0, "macos", 1, ""),
        ({"processes": 3}, "cpu", 0, "linux", 3, ""),
        ({"batch_size": 2}, "cuda", 4, "wsl", 2, "a batch of 2 keeps only 2 of the 4 GPUs busy"),
        ({}, "cuda", 2, "windows", 1, "on Windows one GPU is used"),
    ],
)
def test_there_is_a_process_for_each_gpu(given, device, gpus, system, count, notice):
    got, said = launch.process_count(Settings(**given), device, gpus, system)
    assert (got, said.partition(";")[0]) == (count, notice)


def test_more_processes_than_gpus_is_an_error():
    with pytest.raises(BadInput, match="this environment sees 2"):
        launch.process_count(Settings(processes=3), "cuda", 2, "linux")


@pytest.mark.parametrize(
    ("name", "arch", "mask", "unified"),
    [
        ("r9700-two-linux-igpu-last", "gfx1201", "0,1", [False, False]),
        ("r9700-two-linux-igpu-last", "gfx1201", "1", [False]),
        ("mi355x-container-one-of-eight", "gfx950", None, [False]),
        ("strix-halo-linux-small-carveout", "gfx1151", None, [True]),
    ],
)
def test_only_selected_and_visible_gpus_count(name, arch, mask, unified):
    machine = detect(read_snapshot(machine_file(name)), load_manifests(None))
    env = {"HIP_VISIBLE_DEVICES": mask} if mask else {}
    gpus = launch.usable_gpus(machine, record_for("rocm", (arch,), env=env), env)
    assert [gpu.unified_memory for gpu in gpus] == unified


@pytest.mark.parametrize(
    ("name", "variables", "idle"),
    [
        ("mi355x-container-one-of-eight", {}, True),
        ("r9700-two-linux-igpu-last", {}, True),
        ("r9700-two-linux-igpu-last", {"ROCR_VISIBLE_DEVICES": "-1"}, False),
    ],
)
def test_a_cpu_environment_is_refused_beside_a_usable_gpu_unless_it_was_chosen(
    monkeypatch, tmp_path, name, variables, idle
):
    snapshot = msgspec.structs.replace(read_snapshot(machine_file(name)), env=variables)
    monkeypatch.setattr("trainready.hardware.probe.take_snapshot", lambda: snapshot)
    refusal = launch.idle_gpu_refusal(record_for("cpu"), Home(tmp_path))
    assert bool(refusal and "`trainready install`" in refusal.hint) == idle
    assert not launch.idle_gpu_refusal(record_for("cpu", request=Request(backend="cpu")), Home(tmp_path))


def test_a_gpu_that_no_build_supports_leaves_the_cpu_free_to_train():
    manifests = load_manifests(None)
    machine = detect(read_snapshot(machine_file("mi355x-container-one-of-eight")), manifests)
    ancient = tuple(msgspec.structs.replace(gpu, arch="gfx701") for gpu in machine.gpus)
    assert not launch.trainable_gpu(msgspec.structs.replace(machine, gpus=ancient), manifests)


def test_only_a_model_with_a_fingerprint_may_be_resumed_from_another_folder(tmp_path):
    store(model="model")
    Path("model").rename("moved")
    resuming = {"output": "out", "resume": True, "model": "moved"}
    with pytest.raises(BadInput, match="cannot change this: `--model`"):
        make_request(resuming)
    record = Folder(Path("out")).record()
    documents.write(Path("out/run.json"), msgspec.structs.replace(record, plan={"model_fingerprint": "a"}))
    assert make_request(resuming).settings.model == str(tmp_path / "moved")


@pytest.mark.parametrize(("name", "path"), [("model", "model"), ("data", "data.csv")])
def test_resuming_with_a_moved_input_says_how_to_name_its_new_place(tmp_path, name, path):
    store(model="model", data="data.csv")
    record = Folder(Path("out")).record()
    documents.write(Path("out/run.json"), msgspec.structs.replace(record, plan={"model_fingerprint": "a"}))
    Path(path).rename(f"moved-{path}")
    resuming = {"output": "out", "resume": True}
    with pytest.raises(BadInput, match="is no longer there") as caught:
        make_request(resuming)
    assert f"--resume --{name} PATH" in caught.value.hint
    assert getattr(make_request(resuming | {name: f"moved-{path}"}).settings, name).endswith(f"moved-{path}")


def test_equal_data_weights_are_all_kept():
    assert checked(SPECS["data_weights"], ["1,1", "0.5"], "`--data-weights`") == (1, 1, 0.5)
