"""The parts that gather evidence, on a few files and real child processes."""

import io
import os
import subprocess
import sys
import zipfile

import pytest

from tests.support.indexes import Package
from tests.support.tiny_stack import library
from trainready.core.home import python_in
from trainready.doctor.import_checks import failed_imports
from trainready.env.inspect.contents import site_packages
from trainready.env.inspect.integrity import Damage, find_damage

OPTIONAL_NUMPY = "try:\n    import numpy\nexcept ModuleNotFoundError:\n    pass\n"


def unzip(site, *packages):
    for package in packages:
        with zipfile.ZipFile(io.BytesIO(package.wheel())) as archive:
            archive.extractall(site)


def test_a_file_that_two_packages_ship_is_intact_if_it_matches_either(tmp_path):
    unzip(
        tmp_path,
        *(Package(name, "1.0", files={"space/__init__.py": f"# {name}"}) for name in ("a", "b", "cc")),
    )
    assert find_damage(tmp_path) == find_damage(tmp_path, hashed={"a", "b", "cc"}) == Damage()
    (tmp_path / "space/__init__.py").write_text("")
    assert find_damage(tmp_path).names == ["a", "b", "cc"]


def test_lost_bytecode_and_an_interrupted_pips_leftovers_are_no_damage(tmp_path):
    unzip(tmp_path, Package("a", "1.0", files={"a/__pycache__/b.pyc": "code"}))
    (tmp_path / "a/__pycache__/b.pyc").unlink()
    (tmp_path / "~orch-2.9.0.dist-info").mkdir()
    assert find_damage(tmp_path) == Damage()


@pytest.mark.parametrize(
    ("torch", "extension", "expected"),
    [
        ("", "", {}),
        ("", "import os; os._exit(3)", {"ext": "the process ended with status 3"}),
        ("", "import os; os._exit(0)", {"ext": "the process ended with status 0"}),
        ("raise OSError('no libcudnn')", "", {"torch": "OSError: no libcudnn"}),
        (OPTIONAL_NUMPY, "", {"numpy": "ValueError: dtype size changed"}),
    ],
)
def test_an_import_that_fails_is_blamed_on_the_right_package(tmp_path, torch, extension, expected):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    numpy = library("numpy", text="raise ValueError('dtype size changed')")
    unzip(site_packages(tmp_path), numpy, library("torch", text=torch), library("ext", text=extension))
    assert failed_imports(python_in(tmp_path), os.environ, ["ext"], {"ext": "ext"}) == expected
