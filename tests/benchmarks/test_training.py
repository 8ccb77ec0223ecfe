import math
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from benchmarks import peers, tables, training
from benchmarks.contender import Contender, ContenderFailed
from trainready_runtime.bench import shapes
from trainready_runtime.core.errors import Failure
from trainready_runtime.models.families import qwen3_5, qwen3_5_text
from trainready_runtime.models.hub import find_model
from trainready_runtime.models.loading import meta_model
from trainready_runtime.models.spec import TINY

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "arguments", [["--timeout", "nan"], ["--timeout", "0"], ["--json", "no/such/folder.jsonl"]]
)
def test_bad_arguments_are_refused_before_anything_runs(arguments):
    command = [sys.executable, "-m", "benchmarks.training", "cpu", *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout) == (2, "")
    assert arguments[0] in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("shape", sorted({table.shape for table in tables.TABLES.values()}))
def test_the_stated_size_of_a_model_is_its_real_one(shape):
    model = meta_model(shapes.SHAPES[shape].config())
    assert tables.MODEL_GIB[shape] == math.ceil(2 * model.num_parameters() / tables.GIB)


@pytest.mark.slow
def test_the_rows_with_images_have_the_stated_length_and_train_on_the_engine(tmp_path, monkeypatch):
    text = TINY | {"vocab_size": 300, "num_hidden_layers": 2, "layer_types": ["full_attention"] * 2}
    sizes = {"text_config": qwen3_5_text.TINY_TEXT | text, "vision_config": qwen3_5.TINY_VISION}
    table = tables.TABLES["images"]
    real = shapes.SHAPES[table.shape]
    monkeypatch.setitem(shapes.SHAPES, table.shape, shapes.Shape(real.model_type, real.sizes | sizes))
    places = {"model": str(tmp_path / "model"), "file": str(tmp_path / "rows.jsonl")}
    request = vars(table) | places | {"rows": 1, "steps": 3, "tokens": 1100}
    peers.make_subjects(request, "cpu")
    first_step_ends = []
    result = peers.contend("ours", "cpu", request, first_step_ends.append)
    assert len(first_step_ends) == 1
    assert result["tokens"] == 1100 and "our own backward pass" in result["path"]


@pytest.mark.slow
def test_a_refused_run_gets_a_row_with_the_cause_and_the_next_step(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"text": "one row"}\n')
    places = {"model": str(tmp_path / "absent"), "file": str(tmp_path / "rows.jsonl")}
    with pytest.raises(Failure) as refusal:
        find_model(places["model"], print)
    ours = Contender(sys.executable, "ours", "cpu", tmp_path)
    with closing(ours), pytest.raises(ContenderFailed) as failed:
        ours.ask(vars(tables.TABLES["cpu"]) | places)
    row = training.table_row("ours", {"failed": str(failed.value)}, {})
    assert row == f"| ours | failed: {refusal.value.cause}; {refusal.value.hint} |"
