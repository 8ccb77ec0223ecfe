"""An adapter is merged only into the weights that it was trained on, unless the user chooses others."""

import os
import shutil
import time

import pytest
from safetensors.torch import load_file, save_file

from tests.export.parts import edit_json
from tests.export.test_command import trained
from trainready.core.errors import BadInput
from trainready.core.reporter import Reporter
from trainready.export.source import find_source
from trainready.serve.models import find_base, find_model


def replace_weights(model):
    weights = load_file(model / "model.safetensors")
    save_file({name: each * 1.01 for name, each in weights.items()}, model / "new", {"format": "pt"})
    (model / "new").replace(model / "model.safetensors")


@pytest.fixture
def base(place, tmp_path):
    return shutil.copytree(place.model, tmp_path / "base")


@pytest.mark.slow
def test_changed_weights_are_refused_until_the_user_names_a_base(place, base, home, exported, tmp_path):
    run = trained(place, model=str(base))
    adapter = exported(run, "adapter").output
    converted = find_model(str(run), home, Reporter())
    moved = shutil.copytree(base, tmp_path / "moved", copy_function=shutil.copyfile)
    replace_weights(base)

    for attempt in (
        lambda: exported(run),
        lambda: exported(run / "checkpoints/step-000002"),
        lambda: exported(adapter, "merged"),
        lambda: find_model(str(run), home, Reporter()),
        lambda: find_base(str(run), home, Reporter()),
    ):
        with pytest.raises(BadInput, match=r"are not those that .* was trained on") as caught:
            attempt()
        assert "--base PATH" in caught.value.hint
    assert converted.file.exists()

    assert exported(run, "merged", "f32", output="a", base=str(moved)).warnings == []
    (warning,) = exported(run, "merged", "f32", output="b", base=str(base)).warnings
    assert "has other weights than the adapter was trained on" in warning
    assert "cannot be checked" in find_source(str(run), "zoe/model").warning


def test_a_full_run_needs_its_base_only_for_a_comparison(place, base, home):
    run = trained(place, model=str(base), method="full")
    replace_weights(base)
    assert find_source(str(run)).warning is None
    with pytest.raises(BadInput, match="are not those") as caught:
        find_base(str(run), home, Reporter())
    assert "`--compare`" in caught.value.hint


def test_a_run_without_a_fingerprint_is_judged_by_the_files_times(place, base):
    run = trained(place, model=str(base))
    edit_json(run / "run.json", plan={})
    assert find_source(str(run)).warning is None
    os.utime(base / "model.safetensors", (time.time() + 3600,) * 2)
    assert "are newer than this run" in find_source(str(run)).warning
