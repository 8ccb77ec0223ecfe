"""Tiny wheels with the names and versions of the CPU stack, which real uv installs in a second."""

import importlib.util
import platform
import sys
from functools import cache
from pathlib import Path

from packaging.requirements import Requirement

from tests.support import stand_in_verifier
from tests.support.indexes import Package
from tests.support.planning import manifests
from trainready.hardware.detect import detect
from trainready.hardware.probe import take_snapshot
from trainready.resolve.request import Request
from trainready.resolve.resolver import resolve

PYTHON = "{}.{}".format(*sys.version_info)

# Enough for `doctor`, which passes an array from torch to NumPy and back.
TORCH = """from torch.version import __version__

class ones:
    def __init__(self, size):
        self.size = size

    def sum(self):
        return self.size

    def numpy(self):
        import numpy

        return numpy.ndarray()

def from_numpy(array):
    return array
"""

# Loads a package from the tests' own environment, where its bytecode is compiled already.
FORWARDER = """__file__ = {file!r}
__path__ = [{folder!r}]
with open(__file__, encoding="utf-8") as _source:
    exec(_source.read())
"""


@cache
def this_machine():
    return detect(take_snapshot(), manifests())


def library(name, version="1.0", requires=(), text="VALUE = 1\n", **options):
    """Returns a package that holds one module, with `text` as its source."""
    return Package(name, version, list(requires), {f"{name.replace('-', '_')}/__init__.py": text}, **options)


def torch(version):
    files = {
        "torch/__init__.py": TORCH,
        "torch/version.py": f"__version__ = {version!r}\ncuda = None\nhip = None\n",
        "torch/lib/libtorch_cpu.so": "not a library",
        "torch/include/ATen/ATen.h": "// not a header",
    }
    # The tag makes an install choose the Python that runs the tests, and never download another.
    abi = f"cp{PYTHON.replace('.', '')}"
    tag = f"{abi}-{abi}-linux_{platform.machine()}"
    return Package("torch", version, ["setuptools", "stand-in-verifier"], files, tag=tag)


def forwarder(name):
    """Returns the source of an `__init__.py` that loads the real package."""
    real = Path(importlib.util.find_spec(name).origin)
    return FORWARDER.format(file=str(real), folder=str(real.parent))


def pip():
    files = {
        "pip/__init__.py": forwarder("pip"),
        "pip-1.0.dist-info/entry_points.txt": "[console_scripts]\npip = pip._internal.cli.main:main\n",
    }
    return Package("pip", "1.0", files=files)


def verifier():
    files = {
        "stand_in_verifier.py": Path(stand_in_verifier.__file__).read_text(encoding="utf-8"),
        # Python runs .pth files in the order of their names, and the others must come first.
        "zz_stand_in_verifier.pth": "import stand_in_verifier; stand_in_verifier.take_over()\n",
    }
    return Package("stand-in-verifier", "1.0", files=files)


def packages():
    """Returns the whole stack. Its torch is the second best, so that a test can offer an update."""
    candidate = resolve(this_machine(), Request(backend="cpu"), manifests()).candidates[1]
    versions = {}
    for requirement in map(Requirement, candidate.requirements):
        lowest = (each.version for each in requirement.specifier if each.operator in (">=", "=="))
        versions[requirement.name] = next(lowest, "1.0")
    versions |= manifests().tested_versions(PYTHON)
    special = [
        torch(candidate.version),
        library("transformers", versions["transformers"], ["idna", "safetensors"]),
        library("numpy", versions["numpy"], text="ndarray = list\n"),
        library("idna", "3.10"),
        library("setuptools", "81.0.0"),
        # A bundle's manager installs these from the same wheels as the environment, so they must work.
        *(library(name, versions[name], text=forwarder(name)) for name in ("msgspec", "platformdirs")),
        pip(),
        verifier(),
    ]
    plain = {name: library(name, version) for name, version in versions.items()}
    return list((plain | {package.name: package for package in special}).values())
