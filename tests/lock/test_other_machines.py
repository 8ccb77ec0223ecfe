"""`plan --machine` resolves for that machine, whatever this one is."""

import pytest
from msgspec.structs import replace

from tests.support import amd_index, indexes
from tests.support.cli import machine_file
from tests.support.indexes import Package
from tests.support.planning import manifests
from trainready.core.reporter import Reporter
from trainready.env.build.preview import checked_plan

pytestmark = pytest.mark.slow
TAGS = ("manylinux_2_28_x86_64", "manylinux_2_28_aarch64", "win_amd64", "macosx_14_0_arm64")


@pytest.mark.parametrize(
    ("machine", "platform", "tritons"),
    [
        ("strix-halo-windows-adrenalin-only", "win_amd64", ["triton-windows"]),
        ("dgx-spark-gb10", "manylinux_2_28_aarch64", ["triton"]),
        ("apple-m2-pro-macos-15", "macosx_14_0_arm64", []),
    ],
)
def test_the_wheels_are_that_machines(world, machine, platform, tritons):
    plan = world.plan(machine)
    first, second = plan.candidates[:2]
    torch, *others = indexes.vendor_packages(second)
    if second.devices:  # AMD's has other needs on Windows
        torch, *others = others
    torch.requires.append("native")
    torches = [Package(**vars(torch) | {"tag": f"cp312-cp312-{tag}"}) for tag in TAGS]
    world.stock(second, [*torches, *others])
    natives = [Package("native", "1", tag=f"cp310-abi3-{tag}") for tag in TAGS]
    indexes.publish(world.default, natives, hashes=True)

    document = world.user.json("plan", "--machine", machine_file(machine))
    assert document["torch_version"] == second.version
    assert first.version in [each["torch_version"] for each in document["rejected"]]
    _, lock = checked_plan(plan, manifests(), world.home, Reporter(), live=False)
    assert {file.name for file in lock.files if platform in file.filename} == {"torch", "native"}
    assert [name for name in lock.versions if "triton" in name] == tritons
    assert document["download_bytes"] == lock.download_bytes > indexes.LARGE
    assert not world.home.root.exists()


def test_a_plan_that_cannot_be_confirmed_names_the_fault_and_not_the_absences(world):
    plan = world.plan("strix-halo-windows-adrenalin-only")
    second = plan.candidates[1]
    world.stock(second, amd_index.packages(second, devices=[]))
    checked, lock = checked_plan(replace(plan, findings=()), manifests(), world.home, Reporter(), live=False)
    assert lock is None
    assert checked.findings[0].message.startswith("it does not bring amd-torch-device-gfx1151")
