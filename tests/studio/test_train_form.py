import pytest

from trainready.core.home import Home
from trainready.studio.allowed_folders import AllowedFolders, Forbidden
from trainready.studio.train_form import TrainForm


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
