"""`--overwrite` and the cache of conversions replace only our own files, and only unchanged ones."""

import os
import shutil
import time
from pathlib import Path

import pytest

from tests.export.parts import edit_json, save_adapter, save_model
from tests.export.test_command import TEMPLATE
from trainready.core import receipts
from trainready.core.errors import BadInput
from trainready.core.reporter import Reporter
from trainready.env.store import clean
from trainready.export.cache import gguf_of

pytestmark = pytest.mark.slow

STORED_EXPORT = Path(__file__).parents[1] / "stored/format-1/merged"


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("overwriting")
    base = save_model(folder / "base")
    (base / "chat_template.jinja").write_text(TEMPLATE)
    return save_adapter(folder / "tuned", base)


def edit(path):
    """Changes a byte and keeps the size, a moment after the export."""
    content = bytearray(path.read_bytes())
    content[-4] ^= 1
    path.write_bytes(content)
    os.utime(path, (time.time() + 5,) * 2)
    return bytes(content)


@pytest.mark.parametrize(
    ("kind", "name"), [("merged", "README.md"), ("merged", "model.safetensors"), ("adapter", "README.md")]
)
def test_an_edited_file_in_a_folder_is_not_replaced(kind, name, exported, tuned):
    output = Path(exported(tuned, kind).output)
    for path in output.iterdir():
        path.touch()
    exported(tuned, kind, overwrite=True)
    edited = edit(output / name)
    with pytest.raises(BadInput, match=f"`{name}`, which has changed"):
        exported(tuned, kind, overwrite=True)
    assert (output / name).read_bytes() == edited


def test_a_folder_of_the_first_release_is_replaced_unless_it_was_edited(exported, tuned, tmp_path):
    for name in "same", "edited":
        shutil.copytree(STORED_EXPORT, tmp_path / name)
        (tmp_path / name / receipts.IN_FOLDER).touch()  # it was written last, which git does not keep
    exported(tuned, "adapter", output="same", overwrite=True)
    assert not (tmp_path / "same/model.safetensors").exists()
    edit(tmp_path / "edited/README.md")
    with pytest.raises(BadInput, match="which has changed"):
        exported(tuned, "adapter", output="edited", overwrite=True)


@pytest.mark.parametrize("has_receipt", [True, False])
def test_an_edited_modelfile_stays_while_its_model_is_replaced(has_receipt, exported, tuned, tmp_path):
    gguf, modelfile = tmp_path / "x.gguf", tmp_path / "x.Modelfile"

    def export_again(source):
        if not has_receipt:
            receipts.beside(gguf).unlink()
        return exported(source, output="x.gguf", overwrite=True)

    other = shutil.copytree(tuned.parent / "base", tmp_path / "tuned")
    (other / "chat_template.jinja").write_text(TEMPLATE.replace("[a", "[[a"))
    exported(other, output="x.gguf")
    assert "[[a" in modelfile.read_text()
    assert export_again(tuned).warnings == []
    assert "[[a" not in modelfile.read_text()

    edited, before = edit(modelfile), gguf.read_bytes()
    assert f"{modelfile} is kept" in export_again(other).warnings[-1]
    assert modelfile.read_bytes() == edited
    assert gguf.read_bytes() != before


@pytest.mark.parametrize("kind", ["gguf", "gguf-adapter"])
def test_a_gguf_file_that_is_not_our_unchanged_export_stays(kind, exported, tuned, tmp_path):
    gguf = Path(exported(tuned, kind, output="x.gguf").output)
    receipts.beside(gguf).unlink()  # as the first release left it
    exported(tuned, kind, output="x.gguf", overwrite=True)
    edit(gguf)
    with pytest.raises(BadInput, match="has changed since it was exported"):
        exported(tuned, kind, output="x.gguf", overwrite=True)
    (tmp_path / "theirs.gguf").write_bytes(b"GGUF of another tool")
    with pytest.raises(BadInput, match="not known to be an earlier export"):
        exported(tuned, kind, output="theirs.gguf", overwrite=True)


@pytest.mark.parametrize("has_receipt", [True, False])
def test_the_cache_deletes_only_its_own_files(has_receipt, home, tuned, tmp_path):
    run = shutil.copytree(tuned, tmp_path / "run")
    old = gguf_of(str(run), home, Reporter())
    edit(old.with_suffix(".Modelfile"))
    theirs = [old.with_suffix(".Modelfile"), shutil.copy(old, old.with_name("my-copy-q8_0.gguf"))]
    if not has_receipt:
        receipts.beside(old).unlink()
    edit_json(run / "adapter_config.json", lora_alpha=3)
    new = gguf_of(str(run), home, Reporter())
    assert sorted(old.parent.iterdir()) == sorted(theirs)

    if not has_receipt:
        receipts.beside(new).unlink()
    clean.clean(home, everything=True)
    assert sorted(path for path in home.models.rglob("*") if path.is_file()) == sorted(theirs)
