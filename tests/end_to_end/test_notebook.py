"""The example notebook, run cell by cell on the Python of a really installed environment."""

import json
import math
import shlex

import pytest

from tests.support.cli import REPOSITORY
from tests.support.models import SMOL, real_model

NOTEBOOK = REPOSITORY / "examples/finetune.ipynb"
REPORT = """
import json, pathlib
answer = dpo.generate("My headphones stopped working.")
pathlib.Path("report.json").write_text(json.dumps([report, dpo.metrics, answer, trainready.__file__]))
"""


@pytest.mark.slow
def test_the_notebook_improves_held_out_answers_and_exports(installed):
    cells = json.loads(NOTEBOOK.read_bytes())["cells"]
    *python_cells, command = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    script = "\n".join(python_cells).replace(json.dumps(SMOL), repr(real_model(SMOL)))
    (installed.folder / "notebook.py").write_text(script + REPORT, encoding="utf-8")
    installed.run("run", "--", "python", "notebook.py")

    report, dpo_metrics, answer, package = json.loads((installed.folder / "report.json").read_bytes())
    assert package.startswith(str(installed.environment().resolve()))
    assert report["overlap"] == []
    assert report["difference"]["loss"]["high"] < 0
    assert report["difference"]["reward"]["low"] > 0.5
    assert dpo_metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-3)  # the reference is the first stage
    assert answer in ("billing", "shipping", "repairs")
    assert (installed.folder / "tickets-dpo/evidence.json").is_file()

    program, *arguments = shlex.split(command)
    assert program == "!trainready"
    installed.run(*arguments)
    assert (installed.folder / "tickets-dpo-q8_0.gguf").stat().st_size > 10**8
