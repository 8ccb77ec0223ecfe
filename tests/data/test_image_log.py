"""The log by which studio notices a change to an image that a data file names."""

from PIL import Image

from trainready.studio.stamps import data_stamp
from trainready_runtime.core.image_log import IMAGE_LOG
from trainready_runtime.core.settings import Settings
from trainready_runtime.data.preview import preview


def test_a_stamp_changes_with_a_named_image_and_not_with_reading_it(tmp_path, monkeypatch):
    (data := tmp_path / "a.csv").write_text("image,question,answer\npics/a.png,Who?,Tom\n")
    (image := tmp_path / "pics/a.png").parent.mkdir()
    monkeypatch.setenv(IMAGE_LOG, str(data_stamp([data]).image_log))

    def read():
        before = data_stamp([data])
        preview(str(data), Settings(), tmp_path, one_of_many=False)
        assert data_stamp([data]) == before
        return before.text

    missing = read()
    Image.new("RGB", (8, 8)).save(image)
    small = read()
    Image.new("RGB", (8, 8)).save(tmp_path / "pics/unused.png")
    assert read() == small
    Image.new("RGB", (800, 800)).save(image)
    assert len({missing, small, read()}) == 3
