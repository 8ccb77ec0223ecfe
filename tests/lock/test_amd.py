"""Real uv against the stand-in for AMD's index: torchvision, vLLM, and the SDK for source builds."""

import hashlib
import shutil
import sys

import pytest
from msgspec.structs import replace

from tests.support import amd_index, indexes
from tests.support.indexes import Package
from tests.support.planning import manifests
from trainready.env.build.constraints import Conflict, ConstrainedInstaller
from trainready.env.build.source_build import NotCompiled
from trainready.env.inspect import contents
from trainready.hardware.detect.presets import preset_machine
from trainready.packages.formats import render
from trainready.packages.lock import lockfile
from trainready.resolve.request import Request
from trainready.resolve.resolver import resolve

pytestmark = [pytest.mark.slow, pytest.mark.linux]
HERE = ("{}.{}".format(*sys.version_info),)  # the only Python that is sure to be installed
ON_DEFAULT_INDEX = [
    Package("torchvision", "0.28.0", ["torch==2.13.0"]),
    Package("torchvision", "0.29.2", ["torch>=2.14.0"]),
    Package("torchaudio", "2.11.1", ["torch>=2.11"]),
    Package("vision-tool", "1.0", ["torchvision", "torchaudio"]),
]


def stocked(world, preset, **request):
    world.planned = resolve(preset_machine(preset, manifests()), Request(**request), manifests())
    candidate = world.planned.candidates[0]
    profiles = tuple(replace(each, pythons=HERE) for each in candidate.profiles)
    candidate = replace(candidate, pythons=HERE, profiles=profiles)
    world.stock(candidate, amd_index.packages(candidate, candidate.devices))
    index = indexes.index_of(world.mirror, candidate)
    amd_index.publish(index, amd_index.siblings(candidate, candidate.devices))
    indexes.publish(world.default, ON_DEFAULT_INDEX, hashes=True, metadata=True)
    return candidate


def test_the_stand_in_has_the_habits_of_amds_index(world):
    candidate = stocked(world, "gfx1151-windows")
    files = {file.name: file for file in world.lock(candidate).files}
    assert "/pytorch/whl-next/torch/torch-2.14.0%2Brocm" in files["torch"].url
    assert (files["torch"].sha256, files["rocm"].is_wheel, "triton" in files) == (None, False, False)
    asked = [(path, span) for _, path, span in world.vendors.requests]
    assert any(span for path, span in asked if path.endswith("win_amd64.whl"))
    assert not [path for path, _ in asked if path.endswith(".metadata")]


@pytest.mark.parametrize(
    ("preset", "torch", "vision"),
    [
        ("gfx1151-windows", "2.14.0+rocm10.1.0", "0.29.0a0+rocm10.1.0"),
        ("gfx1100-linux", "2.13.0+rocm10.0.0", "0.28.0+rocm10.0.0"),
        ("gfx1100-linux", "2.15.0+rocm10.2.0", "0.29.2+rocm10.2.0"),
    ],
)
def test_a_lock_pairs_torchvision_with_its_torch(world, preset, torch, vision):
    candidate = stocked(world, preset, torch=torch)
    for added in [], ["vision-tool"]:
        versions = world.lock(candidate, added).versions
        assert versions["torchvision"] == versions[f"amd-torchvision-device-{candidate.devices[0]}"] == vision
    assert versions["torchaudio"] == f"{amd_index.TORCHAUDIO}+{candidate.label}"


@pytest.mark.parametrize(
    ("torch", "vision"),
    [("2.13.0+rocm10.0.0", "0.28.0+rocm10.0.0"), ("2.14.0+rocm10.1.0", "0.29.0a0+rocm10.1.0")],
)
def test_add_pairs_torchvision_with_its_torch_and_keeps_it(world, torch, vision):
    candidate = stocked(world, "gfx1100-linux", torch=torch)
    world.install(candidate)
    venv = world.site.parents[2]
    # An environment from before the table has no pairing in its record.
    holder = ConstrainedInstaller(
        world.context, venv / "bin/python", venv, replace(candidate, torchvision=())
    )

    holder.install(["vision-tool"])
    assert contents.installed_versions(world.site)["torchvision"] == vision
    with pytest.raises(Conflict, match="cannot be installed beside"):
        holder.install(["torchvision>=0.29.2"])
    assert contents.installed_versions(world.site)["torchvision"] == vision


def test_vllms_torch_installs_from_a_mirror_in_a_folder_too(world):
    candidate = stocked(world, "gfx942-linux", extras=("vllm",), name="vllm")
    amd_index.publish_vllm(world.mirror, candidate, candidate.devices, pins_siblings=True)
    world.set(TRAINREADY_MIRROR=world.mirror)
    assert world.install(candidate)["triton"] == amd_index.VLLM_TRITON


@pytest.mark.parametrize("pins_siblings", [False, True])
def test_vllm_gets_its_own_torch_and_triton_beside_amds_torch_of_the_same_name(world, pins_siblings):
    candidate = stocked(world, "gfx942-linux", extras=("vllm",), name="vllm")
    amd_index.publish_vllm(world.mirror, candidate, candidate.devices, pins_siblings=pins_siblings)
    indexes.publish(world.default, [Package("amdsmi", "99.0")], hashes=True, metadata=True)
    plain = replace(candidate, profiles=(), requirements=())
    (amds,) = (file for file in world.lock(plain).files if file.name == "torch")
    world.context.fetched([amds])

    versions = world.install(candidate)

    assert (versions["triton"], versions["amdsmi"]) == (amd_index.VLLM_TRITON, "27.0")
    assert (versions["torchvision"], "amd-torch-device-gfx94x" in versions) == ("0.28.0+rocm10.0.0", True)
    assert amd_index.VLLM_TRITON in next(world.site.glob("torch-*/METADATA")).read_text()
    stored = lockfile.read(next(world.home.root.rglob("environments/*/pylock.toml")))
    (vllms,) = (file for file in stored.files if file.name == "torch")
    kept = [world.context.wheelhouse.path_of(file).read_bytes() for file in (amds, vllms)]
    assert [amd_index.VLLM_TRITON.encode() in content for content in kept] == [False, True]


BACKEND = """import os, pathlib, shutil
def build_wheel(folder, config_settings=None, metadata_directory=None):
    header = pathlib.Path(os.environ["ROCM_HOME"], "include/thrust/complex.h")
    print("header:", header.read_text(), "jobs:", os.environ["MAX_JOBS"])
    return os.path.basename(shutil.copy(next(pathlib.Path().glob("*.whl")), folder))
"""


def flash_attention(world):
    """The real recipe for an Instinct, on a made-up source that needs Thrust as the real one does."""
    candidate = stocked(world, "gfx942-linux", extras=("flash-attn",), torch="2.13.0+rocm10.0.0")
    source = world.folder / "flash-attn"
    Package("flash-attn", "2.8.3").write(source)
    (source / "backend.py").write_text(BACKEND)
    (source / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    )
    archive = world.mirror / "sources.test/flash-attn.tar.gz"
    shutil.make_archive(archive.parent / "flash-attn", "gztar", world.folder, "flash-attn")
    build = replace(
        candidate.source_builds[0],
        origin="https://sources.test/flash-attn.tar.gz",
        sha256=hashlib.sha256(archive.read_bytes()).hexdigest(),
        build_packages=(),
    )
    indexes.publish(world.default, [indexes.real_pip()], hashes=True)
    return replace(candidate, source_builds=(build,))


def test_flash_attention_for_instinct_compiles_against_the_sdk_of_torchs_own_rocm(world):
    candidate = flash_attention(world)
    amd_index.publish(indexes.index_of(world.mirror, candidate), [amd_index.devel(candidate)])
    world.set(ROCM_PATH="/opt/rocm-6.2", MAX_JOBS="3")

    versions = world.install(candidate)

    assert (versions["flash-attn"], "rocm-sdk-devel" in versions) == ("2.8.3", False)
    assert candidate.source_builds[0].tools == ("c++",)
    (log,) = world.home.wheelhouse.glob("built/*/build.log")
    assert "header: from the wheel jobs: 3" in log.read_text()


def test_a_namesake_never_stands_in_for_the_sdk(world):
    candidate = flash_attention(world)
    indexes.publish(world.default, [amd_index.devel(candidate)], hashes=True)
    with pytest.raises(NotCompiled, match=r"its source lacks rocm-sdk-devel==10\.0\.0"):
        world.install(candidate)


@pytest.mark.parametrize("published", [False, True])
def test_a_triton_for_windows_that_is_only_reported_is_taken_where_an_index_has_it(world, published):
    candidate = stocked(world, "gfx1151-windows", torch="2.15")
    if not published:
        (world.default / "triton-windows/index.html").unlink()
    lock = world.lock(candidate)
    assert ("triton-windows" in lock.versions) == published
    assert ('"triton-windows' in render("pyproject", world.planned, lock)) == published
