"""Runs that 0.1.0 stored have no record of their files."""

import os
import shutil
from datetime import datetime
from pathlib import Path

import pytest

from trainready.train.folder import Folder
from trainready_runtime.core import ownership

STORED = Path(__file__).parents[1] / "stored/format-1/lora-run"
THEIRS = ["checkpoints/step-000003/notes.txt", "config.json", "tensorboard/events", "vocab.txt", "wandb/run"]
LEFT = [".trainready.lock", "run.json", *THEIRS]


@pytest.fixture
def copied(tmp_path):
    return Folder(shutil.copytree(STORED, tmp_path / "run", copy_function=shutil.copyfile))


@pytest.fixture
def in_place(copied):
    ended = datetime.strptime(copied.record().ended, "%Y-%m-%dT%H:%M:%S%z").timestamp()
    for path in copied.path.rglob("*"):
        os.utime(path, (ended, ended))
    os.utime(copied.evidence, (ended - 3, ended - 3))
    return copied


def write_later(folder, name):
    path, later = folder.path / name, folder.record_file.stat().st_mtime + 1
    path.parent.mkdir(exist_ok=True)
    path.write_text("theirs")
    os.utime(path, (later, later))


def overwrite(folder):
    for name in THEIRS:
        write_later(folder, name)
    record = folder.record()
    assert folder.conflicting_files(record, "lora", continues=False) == []
    backup = folder.adopt(record)
    folder.clear(record)
    return backup


def test_overwriting_deletes_only_what_the_run_wrote(in_place):
    assert overwrite(in_place) is None
    assert ownership.files_in(in_place.path) == sorted(LEFT)


def test_an_edit_after_the_run_is_in_the_way(in_place):
    write_later(in_place, "chat_template.jinja")
    found = in_place.conflicting_files(in_place.record(), "lora", continues=True)
    assert found == [in_place.path / "chat_template.jinja"]


def test_in_a_copy_that_cannot_show_an_edit_it_is_backed_up(copied):
    write_later(copied, "chat_template.jinja")
    assert (overwrite(copied) / "chat_template.jinja").read_text() == "theirs"
    assert [name for name in ownership.files_in(copied.path) if "backup/" not in name] == sorted(LEFT)


def test_a_copy_made_the_moment_the_run_ended_is_not_taken_for_edits(in_place):
    for name in ("run.json", "evidence.json", "adapter_model.safetensors"):
        write_at = in_place.record_file.stat().st_mtime + 0.1
        os.utime(in_place.path / name, (write_at, write_at))
    assert in_place.conflicting_files(in_place.record(), "lora", continues=False) == []
