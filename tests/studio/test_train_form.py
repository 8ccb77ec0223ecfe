import pytest

from trainready.core.errors import BadInput
from trainready.core.home import Home
from trainready.studio.allowed_folders import AllowedFolders, Forbidden
from trainready.studio.form_values import as_text, parse_fields
from trainready.studio.train_form import TrainForm
from trainready.studio.uploads import path_in_batch


def test_each_line_of_the_data_field_is_a_source_inside_the_folder(tmp_path, monkeypatch):
    work = tmp_path.resolve() / "work"
    work.mkdir()
    monkeypatch.chdir(work)
    for name in ("a,b.csv", "c.xlsx", "../other.csv"):
        (work / name).touch()
    form = TrainForm(AllowedFolders(Home(tmp_path / "home"), (work,)))
    words, output = form.training({"model": "some/model", "data": "a,b.csv\nc.xlsx\n"})
    assert words[3:7] == ["--data", "a,b.csv", "--data", "c.xlsx"]
    assert output.name == "model-a-b"
    with pytest.raises(Forbidden, match="leads outside"):
        form.preview({"model": "some/model", "data": "c.xlsx\n../other.csv"})


@pytest.mark.parametrize(
    ("name", "text", "hint"),
    [
        ("max_steps", "1.000", "write `1000` or `1`"),
        ("max_steps", "2.500", "write `2500`"),
        ("epochs", "1.500", "write `1500` or `1.5`"),
        ("epochs", "1.125", "write `1125` or `1.1250`"),
        ("max_memory", "8.000 MiB", "write `8000 MiB` or `8 MiB`"),
        ("data_weights", "1\n10.000", "write `10000` or `10`"),
    ],
)
def test_a_point_that_may_separate_thousands_is_refused(name, text, hint):
    values, problems = parse_fields({name: text})
    assert (values, problems[name].hint) == ({}, hint)


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("learning_rate", "0.001", 0.001),
        ("learning_rate", "1.000e-4", 1e-4),
        ("epochs", "1.1250", 1.125),
        ("temperature", "1.250", 1.25),  # 1250 is beyond its limit
        ("data_weights", "0,5\n2", (0.5, 2)),
    ],
)
def test_a_number_with_one_reading_is_taken(name, text, value):
    assert parse_fields({name: text}) == ({name: value}, {})


@pytest.mark.parametrize("text", ["100MiB", "6GiB", "24GB", "1536MiB", "500MB", "123456789"])
def test_a_size_is_written_back_as_people_type_it(text):
    values, _ = parse_fields({"max_memory": text})
    assert as_text("max_memory", values["max_memory"]) == text


def test_a_comma_in_one_weight_does_not_stand_for_a_missing_one():
    _, problems = parse_fields({"data": "a.csv\nb.csv", "data_weights": "1,5\n"})
    assert "ambiguous" in problems["data_weights"].message


@pytest.mark.parametrize(
    "name", ["../a.png", "/a.png", "b/../../a.png", "..\\a.png", ".git/a.txt", "a.py", ""]
)
def test_an_uploaded_folder_takes_only_data_and_pictures_within_it(name):
    with pytest.raises(BadInput):
        path_in_batch(name)
