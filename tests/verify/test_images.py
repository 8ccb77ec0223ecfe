"""The checks of what images need: Pillow, an image processor and torchvision."""

import sys

import pytest
from PIL import Image

from trainready_runtime.core.errors import Failure
from trainready_runtime.verify.grading import Skip
from trainready_runtime.verify.images import check_images
from trainready_runtime.verify.torchvision_ops import check_torchvision


def test_an_image_that_stays_sideways_fails_the_check(monkeypatch):
    assert check_images().acceptable
    monkeypatch.setattr(Image.Image, "getexif", lambda image: Image.Exif())
    assert not check_images().acceptable


def test_an_environment_without_pillow_skips_the_check(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(Skip, match="Pillow is not installed"):
        check_images()


def test_a_torchvision_for_another_torch_fails_and_stays_hidden(tmp_path, monkeypatch):
    (tmp_path / "torchvision.py").write_text("raise RuntimeError('operator torchvision::nms does not exist')")
    (tmp_path / "torchvision-0.1.dist-info").mkdir()
    (tmp_path / "torchvision-0.1.dist-info/METADATA").write_text("Name: torchvision\nVersion: 0.1\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "torchvision", None)
    with pytest.raises(Failure, match=r"torchvision cannot be imported: .*nms does not exist"):
        check_torchvision()
    assert sys.modules["torchvision"] is None
