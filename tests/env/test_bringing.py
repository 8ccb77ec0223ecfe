from types import SimpleNamespace

import pytest

from tests.support.planning import case, plan_of
from trainready.env.build.user_packages import mismatched_siblings
from trainready.env.inspect.contents import Package


@pytest.mark.parametrize(("version", "alien"), [("0.29.2", []), ("0.29.0", ["torchvision"])])
def test_a_torchvision_for_another_torch_of_the_same_rocm_is_not_carried_over(tmp_path, version, alien):
    candidate = plan_of(case("strix-halo-linux-small-carveout"), torch="2.15").candidates[0]
    packages = [Package("torchvision", f"{version}+{candidate.label}")]
    additions = SimpleNamespace(generation=SimpleNamespace(venv=tmp_path), packages=packages)
    assert list(mismatched_siblings(additions, candidate)) == alien
