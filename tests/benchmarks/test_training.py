import subprocess
import sys

import pytest

from benchmarks import peers, training
from trainready_runtime.bench import shapes
from trainready_runtime.models.families import qwen3_5, qwen3_5_text
from trainready_runtime.models.spec import TINY


@pytest.mark.parametrize(
    "arguments", [["--timeout", "nan"], ["--timeout", "0"], ["--json", "no/such/folder.jsonl"]]
)
def test_bad_arguments_are_refused_before_anything_runs(arguments, tmp_path):
    command = [sys.executable, training.__file__, "cpu", *arguments]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout) == (2, "")
    assert arguments[0] in result.stderr.splitlines()[-1]


def test_a_contender_that_times_out_is_reported():
    result = training.Contender("ours", "cpu").run({}, 0.01)
    assert "failed: no result after 0.01 s; raise `--timeout`" in training.table_row("ours", result, {})


@pytest.mark.slow
def test_the_rows_with_images_have_the_stated_length_and_train_on_the_engine(tmp_path, monkeypatch):
    text = TINY | {"vocab_size": 300, "num_hidden_layers": 2, "layer_types": ["full_attention"] * 2}
    sizes = {"text_config": qwen3_5_text.TINY_TEXT | text, "vision_config": qwen3_5.TINY_VISION}
    table = training.TABLES["images"]
    real = shapes.SHAPES[table.shape]
    monkeypatch.setitem(shapes.SHAPES, table.shape, shapes.Shape(real.model_type, real.sizes | sizes))
    places = {"model": str(tmp_path / "model"), "file": str(tmp_path / "rows.jsonl")}
    request = vars(table) | places | {"rows": 1, "steps": 3, "tokens": 1100}
    peers.contend("make", "cpu", request)
    result, _ = peers.contend("ours", "cpu", request)
    assert result["tokens"] == 1100 and "our own backward pass" in result["path"]
