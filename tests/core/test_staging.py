"""A staged file or folder appears whole, or not at all."""

import pytest

from trainready_runtime.core.storage import staged_directory, staged_file


def test_an_interrupted_write_leaves_nothing(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), staged_file(tmp_path / "file") as staging:
        staging.write_text("new")
        raise KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt), staged_directory(tmp_path / "folder") as staging:
        (staging / "half").touch()
        raise KeyboardInterrupt
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}


def test_what_a_killed_process_left_is_not_published(tmp_path):
    (tmp_path / "folder.part").mkdir()
    (tmp_path / "folder.part/stale").touch()
    with staged_directory(tmp_path / "folder") as staging:
        (staging / "new").touch()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["folder", "new"]


def test_of_two_concurrent_writers_the_first_to_finish_wins(tmp_path):
    with staged_directory(tmp_path / "folder", concurrent=True) as slow:
        (slow / "slow").touch()
        with staged_directory(tmp_path / "folder", concurrent=True) as quick:
            (quick / "quick").touch()
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["folder", "quick"]
