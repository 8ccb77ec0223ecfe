"""What the release of format 1 stored opens whole, resumes and exports."""

import json
import shutil
from pathlib import Path

import msgspec
import pytest

from tests.support.llama import put_on_path
from trainready.core.home import Home
from trainready.env.store import state
from trainready.env.store.generation import numbered
from trainready.hardware.snapshot import read_snapshot
from trainready.llamacpp import store
from trainready.packages.lock import lockfile
from trainready.studio.chat.conversations import Conversations
from trainready.train.folder import Folder

STORED = Path(__file__).with_name("format-1")
HOME = Home(STORED / "home")
CONVERSATION = "4746870db2ae13b6"


def copy_into(folder):
    """Runs name their model and data by absolute paths, so those follow."""
    shutil.copytree(STORED, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("home"))
    for path in folder.glob("*-run/**/*.json"):
        path.write_text(path.read_text("utf-8").replace("/srv/example", str(folder)), "utf-8")


def assert_contains(opened, stored):
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_contains(opened[key], value)
    elif isinstance(stored, list):
        for opened_item, stored_item in zip(opened, stored, strict=True):
            assert_contains(opened_item, stored_item)
    else:
        assert opened == stored


def losses(path):
    return [json.loads(line)["loss"] for line in path.read_text().splitlines()]


READERS = {
    "snapshot.json": lambda: read_snapshot(STORED / "snapshot.json"),
    "lora-run/run.json": Folder(STORED / "lora-run").record,
    "grpo-run/run.json": Folder(STORED / "grpo-run").record,
    "home/state.json": lambda: state.read_state(HOME),
    "home/environments/1/environment.json": numbered(HOME, 1).record,
    "home/environments/1/evidence.json": numbered(HOME, 1).evidence,
    "home/llama.cpp/llama.json": lambda: store.read(HOME),
    f"home/studio/conversations/{CONVERSATION}.json": lambda: Conversations(
        HOME.studio / "conversations"
    ).read(CONVERSATION),
}


@pytest.mark.parametrize("name", READERS)
def test_every_stored_value_is_read(name):
    stored = json.loads((STORED / name).read_bytes())
    assert stored.pop("format") == 1
    assert_contains(msgspec.to_builtins(READERS[name]()), stored)


def test_the_lock_is_read_whole():
    path = numbered(HOME, 1).lock_file
    assert lockfile.dumps(lockfile.read(path)) == path.read_text("utf-8")


def test_the_home_is_listed_and_the_snapshot_is_planned_for(user):
    shutil.copytree(HOME.root, user.home)
    listing = user.json("list")
    assert listing["active"] == 1
    assert [(each["verified"], each["backend"]) for each in listing["environments"]] == [(True, "cpu")]
    assert user.json("plan", "--offline", "--machine", STORED / "snapshot.json")["backend"] == "cpu"


@pytest.mark.slow
@pytest.mark.linux
def test_runs_export_resume_and_are_overwritten(installed):
    copy_into(installed.folder)
    exported = put_on_path(installed).json("export", "lora-run")
    assert (exported["check"]["loaded_by"], exported["warnings"]) == ("llama.cpp", [])

    assert installed.json("train", "--output", "lora-run", "--resume", "--max-steps", 6)["steps"] == 6
    unbroken = losses(STORED / "unbroken-metrics.jsonl")
    assert losses(installed.folder / "lora-run/metrics.jsonl") == pytest.approx(unbroken, rel=1e-5)

    before = (installed.folder / "merged/model.safetensors").read_bytes()
    installed.run("export", "lora-run", "--format", "merged", "--output", "merged", "--overwrite")
    assert (installed.folder / "merged/model.safetensors").read_bytes() != before

    resumed = installed.run("train", "--output", "grpo-run", "--resume", "--max-steps", 3)
    assert "Resuming after step 2" in resumed.stderr
