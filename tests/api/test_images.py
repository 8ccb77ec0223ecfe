"""`trainready.finetune` on images in memory."""

import json
from pathlib import Path

import datasets
import pytest
from PIL import Image

import trainready
from tests.runtime.image_models import save_image_model, save_picture
from trainready.api.data import StagedData

pytestmark = pytest.mark.slow
QA = {"question": "q", "answer": "a"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_image_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_picture(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINREADY_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("trainready_runtime.train.model_plan.find_mismatch", lambda *_, **__: None)
    monkeypatch.chdir(tmp_path)
    save_picture("a.png", 0)


def test_every_form_in_memory_gives_the_image(model):
    picture = Image.open("a.png").convert("RGB")
    content = [{"type": "image", "image": picture}, {"type": "text", "text": "q"}]
    by_path = datasets.Dataset.from_list([QA | {"image": "a.png"}])
    sources = [
        [QA | {"image": "a.png"}, QA | {"image": Path("a.png")}, QA | {"scan": picture}],
        [QA | {"image": {"bytes": Path("a.png").read_bytes(), "path": None}}],
        [{"messages": [{"role": "user", "content": content}, {"role": "assistant", "content": "a"}]}],
        by_path,
        datasets.Dataset.from_list([QA | {"images": ["a.png"]}]).to_pandas().to_dict("records"),
        [QA | {"image": "a.png; A.PNG"}],
        [
            {
                "messages": [
                    {"role": "user", "content": [{"image": "a.png"}]},
                    {"role": "assistant", "content": "a"},
                ]
            }
        ],
        by_path.cast_column("image", datasets.Image()),
        datasets.Dataset.from_list([QA | {"images": [picture]}]),
        by_path.cast_column("image", datasets.Image()).to_iterable_dataset(),
    ]
    report = trainready.finetune(model, sources, dry_run=True, image_size=16, progress=False).plan["data"]
    assert (report["examples"], report["images"], report["image_size"]) == (12, 13, 16)


def test_a_path_that_is_text_is_trained_as_it_is_written(tmp_path):
    arguments = {"path": "a.png", "image": "a.png", "url": "a.png"}
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "crop", "arguments": arguments}}]}
    rows = [
        {
            "messages": [
                {"role": "user", "content": "q"},
                call,
                {"role": "tool", "content": {"image": "a.png"}},
            ]
        },
        {"question": "q", "answer": {"image": "a.png"}, "file_name": "a.png"},
    ]
    [staged] = StagedData(tmp_path, ["input=file_name"]).sources(rows, "data")
    assert list(map(json.loads, Path(staged).read_text().splitlines())) == rows


def test_a_run_resumes_from_its_copy_until_an_image_changes(model, tmp_path, monkeypatch):
    rows = [QA | {"image": Image.new("RGB", (20, 30), "red")}, QA | {"image": "a.png"}]
    options = {"output": tmp_path / "run", "progress": False}
    first = trainready.finetune(model, rows, max_steps=1, batch_size=2, precision="fp32", **options)

    monkeypatch.chdir(model)
    resumed = trainready.finetune(resume=True, max_steps=2, **options)
    assert (resumed.steps, resumed.plan["data"]) == (2, first.plan["data"])
    save_picture(tmp_path / "a.png", 1)
    with pytest.raises(trainready.TrainreadyError, match="has changed since the checkpoint"):
        trainready.finetune(resume=True, max_steps=3, **options)
    (tmp_path / "a.png").unlink()
    with pytest.raises(trainready.TrainreadyError, match=r"line 2: the image .*a\.png` does not exist"):
        trainready.finetune(resume=True, max_steps=3, **options)
