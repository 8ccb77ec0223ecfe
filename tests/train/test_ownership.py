import json
import os
import shutil
from pathlib import Path

import pytest

from trainready_runtime.core import fingerprints, ownership, storage
from trainready_runtime.core.fingerprints import file_fingerprint, model_fingerprint


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def test_only_recorded_and_unchanged_files_are_removed_even_from_a_copy(tmp_path):
    first = write(tmp_path / "first", {"same": "1", "edited": "2", "sub/same": "3", "linked": "4"})
    ownership.record(first, ownership.files_in(first))
    copy = shutil.copytree(first, tmp_path / "copy", copy_function=shutil.copyfile)
    write(copy, {"edited": "5", "theirs": "6"})
    (copy / "linked").unlink()
    (copy / "linked").symlink_to(first / "linked")
    assert ownership.external(copy, [*ownership.files_in(copy), "absent"]) == ["edited", "linked", "theirs"]
    ownership.remove(copy)
    assert sorted(path.name for path in copy.iterdir()) == ["edited", "linked", "theirs"]


def test_moving_in_replaces_ours_and_moves_nothing_where_a_users_file_is_in_the_way(tmp_path):
    folder = write(tmp_path / "folder", {"theirs": "kept"})
    for text in ("old", "new"):
        ownership.move_in(write(tmp_path / "draft", {"sub/a": text}), folder)
    with pytest.raises(FileExistsError, match="theirs"):
        ownership.move_in(write(tmp_path / "draft", {"sub/a": "newer", "theirs": "lost"}), folder)
    assert [(folder / name).read_text() for name in ("sub/a", "theirs")] == ["new", "kept"]


def test_a_log_is_ours_while_it_grows_and_an_edit_counts_once_it_is_sealed(tmp_path):
    ownership.record_growing(tmp_path, ["log", "never written"])
    assert ownership.is_ours(write(tmp_path, {"log": "a"}), "log")
    ownership.seal(tmp_path)
    assert ownership.recorded(tmp_path) == ["log"]
    assert ownership.is_ours(tmp_path, "log")
    assert not ownership.is_ours(write(tmp_path, {"log": "b"}), "log")


def test_a_record_reaches_nothing_outside_its_folder_and_a_newer_one_is_left_alone(tmp_path):
    folder = write(tmp_path, {"outside": "1", "run/inside": "2"}) / "run"
    ownership.record(folder, ["../outside", str(tmp_path / "outside")])
    ownership.remove(folder)
    newer = json.dumps({"format": 2, "files": {"inside": [file_fingerprint(folder / "inside")]}})
    ownership.remove(write(folder, {ownership.RECORD: newer}))
    with pytest.raises(PermissionError, match="newer trainready"):
        ownership.record(folder, ["inside"])
    assert ownership.files_in(tmp_path) == ["outside", f"run/{ownership.RECORD}", "run/inside"]


def save_tensors(path, tensors):
    header, end = {"__metadata__": {"saved as": path.name}}, 0
    for name, data in tensors.items():
        header[name] = {"dtype": "U8", "shape": [len(data)], "data_offsets": [end, end + len(data)]}
        end += len(data)
    text = json.dumps(header).encode()
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(len(text).to_bytes(8, "little") + text + b"".join(tensors.values()))
    return path.parent


TENSORS = {"embedding": bytes(2**20), "norm": bytes(64), "head": bytes(2**20)}


@pytest.mark.parametrize("sampled", [False, True])
def test_a_models_fingerprint_follows_every_tensor_and_not_the_files(tmp_path, monkeypatch, sampled):
    if sampled:
        monkeypatch.setattr(fingerprints, "_WHOLE_MODEL_BYTES", 0)
        monkeypatch.setattr(fingerprints, "_MODEL_BLOCKS", 4)
    original = model_fingerprint(save_tensors(tmp_path / "model" / "model.safetensors", TENSORS))
    for name, data in TENSORS.items():
        tuned = save_tensors(tmp_path / name / "model.safetensors", TENSORS | {name: b"\1" * len(data)})
        assert model_fingerprint(tuned) != original
        save_tensors(tmp_path / "sharded" / f"{name}.safetensors", {name: data})
    index = json.dumps({"weight_map": {name: f"{name}.safetensors" for name in TENSORS}})
    assert model_fingerprint(write(tmp_path / "sharded", {"model.safetensors.index.json": index})) == original
    assert model_fingerprint(tmp_path) is None


def test_a_huge_file_is_sampled_and_a_small_tensor_in_it_still_counts(tmp_path):
    def fingerprint(norm):
        path, half = tmp_path / "model.safetensors", 2**35
        ranges = {"a": [0, half], "norm": [half, half + 1], "b": [half + 1, 2 * half + 999]}
        header = {name: {"dtype": "U8", "shape": [], "data_offsets": ends} for name, ends in ranges.items()}
        text = json.dumps(header).encode()
        with path.open("wb") as file:  # sparse
            file.write(len(text).to_bytes(8, "little") + text)
            file.seek(half, os.SEEK_CUR)
            file.write(norm)
            file.truncate(8 + len(text) + 2 * half + 999)
        found = file_fingerprint(path), model_fingerprint(tmp_path)
        path.unlink()
        return found

    assert not set(fingerprint(b"1")) & set(fingerprint(b"2"))


def test_a_rename_that_a_virus_scanner_blocks_is_tried_again(tmp_path, monkeypatch):
    refusals, replace = [PermissionError(), PermissionError()], Path.replace

    def held(source, target):
        if refusals:
            raise refusals.pop()
        return replace(source, target)

    monkeypatch.setattr(storage, "_RETRY_PAUSES", (0, 0, 0))
    monkeypatch.setattr(Path, "replace", held)
    storage.replace_file(tmp_path / "file", b"whole")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"whole"]
