"""Real uv installs the planned build from indexes with the vendors' habits."""

import pytest

from tests.support import amd_index, indexes
from tests.support.indexes import LARGE, Package
from trainready.core.errors import BuildFault
from trainready.packages.lock.locker import NotOffered

pytestmark = [pytest.mark.slow, pytest.mark.linux]
RADEON = "rx7900xtx-linux-debian-hipconfig-5-7"


def named(versions, *prefixes):
    return {name for name in versions if name.startswith(prefixes)}


@pytest.mark.parametrize(
    ("metadata", "ranges", "link", "folder"),
    [
        (True, False, "../files/", False),
        (False, True, "{index}/files/", False),
        (False, False, "{path}/files/", False),
        (False, False, "{index}/files/", True),
        (True, False, "{path}/files/", True),
    ],
)
def test_amds_index_gives_the_selected_devices_and_each_large_file_once(
    world, metadata, ranges, link, folder
):
    candidate = world.plan("rx7900xtx-rx9070xt-linux-mixed").candidates[0]
    link = link.format(index=candidate.index, path="/" + candidate.index.split("/", 3)[3])
    packages = world.stock(candidate, metadata=metadata, link=link)
    world.vendors.ranges = ranges
    if folder:
        world.set(TRAINREADY_MIRROR=world.mirror)
    if metadata:
        indexes.publish(indexes.index_of(world.mirror, candidate), [indexes.setuptools("70.2")])
    versions = world.install(candidate)

    wanted = [each for each in packages if not any(other in each.name for other in ("gfx103", "gfx115"))]
    wanted = [each for each in wanted if each.tag != amd_index.WINDOWS]
    assert {name: versions[name] for name in named(versions, "torch", "triton", "rocm", "amd")} == {
        each.name: each.version for each in wanted
    }
    assert (versions["sympy"], versions["setuptools"]) == ("1.14", "81.0.0")
    assert not list(world.site.glob("placeholder*"))
    assert not [path for _, path, _ in world.vendors.requests if "gfx103" in path or "gfx115" in path]
    crossings = {round(world.vendors.sent.get(each.filename, 0) / LARGE) for each in wanted if each.padding}
    assert crossings == {0 if folder else 1}


@pytest.mark.parametrize(
    ("machine", "build", "triton"),
    [(RADEON, "rocm7.2", "triton-rocm"), ("core-ultra-155h-linux", "xpu", "triton-xpu")],
)
def test_pytorchs_index_gives_its_own_triton_and_no_other(world, machine, build, triton):
    candidate = next(each for each in world.plan(machine).candidates if each.build == build)
    world.stock(candidate)
    versions = world.install(candidate)
    assert (versions["torch"], named(versions, "triton")) == (candidate.version, {triton})
    assert not list(world.site.glob("placeholder*"))


def test_cuda_comes_from_the_default_index_only_where_plain_torch_is_that_build(world):
    by_version = {each.version: each for each in world.plan("h100-linux-driver-580").candidates}
    world.stock(by_version["2.14.1+cu126"])
    plain = [indexes.torch(version, backend="cuda") for version in ("2.14.0", "2.14.1")]
    indexes.publish(world.default, plain, hashes=True)
    assert world.install(by_version["2.14.1+cu126"])["torch"] == "2.14.1+cu126"
    assert world.install(by_version["2.14.0+cu130"])["torch"] == "2.14.0"
    for absent in ("2.14.0+cu126", "2.13.0+cu130"):
        with pytest.raises(NotOffered):
            world.lock(by_version[absent])


def test_a_wheelhouse_alone_builds_rocm_and_wsl_gets_its_bridge(world):
    candidate = world.plan("strix-halo-wsl-librocdxg").candidates[0]
    packages = [*indexes.vendor_packages(candidate), *indexes.common_packages(candidate)]
    world.set(PIP_NO_INDEX="1", PIP_FIND_LINKS=indexes.wheelhouse(world.folder / "my wheels", packages))
    assert "rocm" in world.install(candidate)
    assert (world.site / "_rocm_sdk_core/lib/librocdxg.so").read_text() == "bridge"
    assert world.vendors.requests == world.index.requests == []


def test_an_index_without_hashes_sends_a_large_dependency_once(world):
    candidate = world.plan("h100-linux-driver-580").candidates[0]
    library = Package("cuda-library", "1.0", padding=LARGE)
    torch = indexes.torch(candidate.torch, [library.name], backend="cuda")
    indexes.publish(world.default, [torch, library, *indexes.common_packages(candidate)])
    world.install(candidate)
    assert round(world.index.sent[library.filename] / LARGE) == 1


def test_an_unknown_extra_is_caught_before_any_download(world):
    candidate = world.plan(RADEON).candidates[0]
    torch, *_ = world.stock(candidate, amd_index.packages(candidate, devices=["gfx1030"]))
    with pytest.raises(BuildFault, match="does not bring amd-torch-device-gfx1100"):
        world.lock(candidate)
    assert world.vendors.sent[torch.filename] < LARGE / 10


def test_a_placeholder_never_fills_a_gap_in_the_vendors_index(world):
    candidate = world.plan(RADEON).candidates[0]
    world.stock(candidate)
    (indexes.index_of(world.mirror, candidate) / "rocm-sdk-device-gfx1100/index.html").unlink()
    with pytest.raises(BuildFault, match="its source lacks rocm-sdk-device-gfx1100=="):
        world.lock(candidate)


def test_an_added_package_gets_the_vendors_packages_and_no_second_triton(world):
    candidate = world.plan(RADEON).candidates[0]
    world.stock(candidate, [*indexes.vendor_packages(candidate), Package("rocm-sdk-devel", "1.0")])
    added = [Package("tool", "1", ["rocm-sdk-devel"]), Package("rival", "1", ["triton-xpu"])]
    indexes.publish(world.default, [*added, Package("triton-xpu", "3.8")], hashes=True)
    urls = {file.name: file.url for file in world.lock(candidate, ["tool"]).files}
    assert urls["rocm-sdk-devel"].startswith(world.vendors.url)
    with pytest.raises(BuildFault, match="triton and triton-xpu would overwrite each other"):
        world.lock(candidate, ["rival"])


def test_a_damaged_wheel_is_named_and_not_kept(world):
    candidate = world.plan(RADEON).candidates[0]
    torch, *_ = world.stock(candidate)
    (indexes.index_of(world.mirror, candidate) / "torch" / torch.filename).write_text("<html>Sign in</html>")
    with pytest.raises(BuildFault, match="is missing or damaged"):
        world.lock(candidate)
    assert list(world.home.wheelhouse.iterdir()) == []


def test_torchvision_comes_from_the_vendor_or_not_at_all(world):
    candidate = world.plan("rtx-3090-and-rx-7800-xt-linux", backend="cpu").candidates[0]
    world.stock(candidate)
    release = candidate.torchvision[0]
    indexes.publish(world.default, [Package("torchvision", release, ["torch"])], hashes=True, metadata=True)
    assert "torchvision" not in world.lock(candidate).versions

    own = Package("torchvision", f"{release}+cpu", ["torch"])
    newer = Package("torchvision", "9.0+cpu", ["torch"])
    indexes.publish(indexes.index_of(world.mirror, candidate), [own, newer])
    assert world.lock(candidate).versions["torchvision"] == own.version


def test_the_default_indexs_torch_gets_its_own_torchvision_and_not_the_newest(world):
    candidates = world.plan("h100-linux-driver-580").candidates
    candidate = next(each for each in candidates if each.on_default_index)
    world.stock(candidate)
    offered = [Package("torchvision", version, ["torch"]) for version in (candidate.torchvision[-1], "9.0")]
    indexes.publish(world.default, offered, hashes=True, metadata=True)
    assert world.lock(candidate).versions["torchvision"] == candidate.torchvision[-1]
