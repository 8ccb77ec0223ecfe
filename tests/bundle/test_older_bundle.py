"""A bundle that was made before the libraries' tested versions last changed."""

from pathlib import Path

import pytest

from tests.support import indexes
from tests.support.planning import case, manifests, plan_of
from trainready.bundle.compatibility import plan_for_bundle
from trainready.bundle.layout import Label
from trainready.bundle.reading import Bundle
from trainready.core.errors import NoPlan
from trainready.packages.lock.lockfile import Lock
from trainready.packages.sources.files import File


def fitted_without(name):
    plan = plan_of(case("cpu-vm-virtual-display-with-toolkit"))
    best = plan.candidates[0]
    packages = [each for each in indexes.common_packages(best) if each.name != name]
    files = tuple(File(each.name, each.version, f"file:///{each.filename}") for each in packages)
    about = {"created": "", "trainready": "1", "platform": "linux-x86_64", "gpus": (), "python": "3.12"}
    label = Label(**about, build=best.build, backend="cpu", torch_version=best.version, python_included=False)
    return plan_for_bundle(plan, Bundle(Path(), label, Lock("3.12", files)), manifests()).candidates[0]


def test_it_installs_without_a_library_that_training_does_not_need():
    candidate = fitted_without("python-calamine")
    assert not any("calamine" in line for line in candidate.requirements)
    assert candidate.tested == {}  # so the next install with a network is an update


def test_it_is_refused_without_one_that_training_needs():
    with pytest.raises(NoPlan, match="it lacks peft"):
        fitted_without("peft")
