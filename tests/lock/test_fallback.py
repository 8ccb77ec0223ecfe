"""The whole install command, as it falls back from one ranked candidate to the next."""

import pytest

from tests.support import indexes
from tests.support.fake_machine import inside, needs_bubblewrap
from tests.support.planning import case
from trainready.env.build.failed_candidates import MAX_DOWNLOADS
from trainready.env.inspect import contents

pytestmark = [pytest.mark.slow, pytest.mark.linux]
RADEON = "rx7900xtx-linux-debian-hipconfig-5-7"


def spoil(world, candidate, package):
    path = indexes.index_of(world.mirror, candidate) / "files" / package.filename
    path.write_bytes(path.read_bytes().replace(bytes(64), b"x" * 64, 1))


@needs_bubblewrap
def test_missing_unresolvable_and_wrongly_hashed_builds_lead_to_the_next(world):
    machine = "rx6900xt-container-no-devices"  # its own fault keeps the environment, with any torch
    missing, unresolvable, spoilt, sound = world.plan(machine).candidates[:4]
    packages = indexes.vendor_packages(unresolvable)
    packages[0].requires.append("nowhere")
    world.stock(unresolvable, packages)
    damaged = world.stock(spoilt, hashes=True)[0]
    spoil(world, spoilt, damaged)
    world.stock(sound, indexes.vendor_packages(sound)[:-1], hashes=True)  # one `rocm` serves both

    said = world.user.run("install", status=1, command=inside(case(machine), world.folder / "machine")).stderr
    assert f"skipped torch {missing.version}: no linux-x86_64 wheel is in your own sources or at " in said
    assert f"{unresolvable.title} cannot be used: its packages cannot be resolved" in said
    assert f"{spoilt.title} cannot be used: {damaged.filename} arrived with the wrong" in said
    assert "kept, unverified" in said
    assert contents.installed_versions(world.user.site_packages(1))["torch"] == sound.version


@needs_bubblewrap
def test_downloads_are_capped_and_a_gpu_machine_never_ends_on_a_cpu_build(world):
    candidates = [each for each in world.plan(RADEON).candidates if "rocm" not in each.own_packages][:5]
    torches = [world.stock(candidate, hashes=True, metadata=True)[0] for candidate in candidates]
    for candidate, torch in zip(candidates, torches, strict=True):
        spoil(world, candidate, torch)
    world.stock(world.plan(RADEON, backend="cpu").candidates[0])

    command = inside(case(RADEON), world.folder / "machine")
    assert "error: no rocm build worked" in world.user.run("install", status=1, command=command).stderr
    fetched = [name for name in world.vendors.sent if name.startswith("torch") and name.endswith(".whl")]
    assert fetched == [torch.filename for torch in torches[:MAX_DOWNLOADS]]
    assert not [path for _, path, _ in world.vendors.requests if "/cpu/" in path]
    assert world.user.json("list")["environments"] == []


def test_a_broken_newer_torch_gives_way_to_the_real_one_and_is_not_fetched_again(
    world, offline_settings, real_lock
):
    newest = world.plan("cpu-vm-virtual-display-with-toolkit").candidates[0]
    broken = indexes.torch(newest.version)
    broken.files["torch/__init__.py"] = "raise ImportError('libtorch_cpu.so: undefined symbol: at_add')"
    indexes.publish(indexes.index_of(world.mirror, newest), [broken])
    indexes.publish(world.default, [indexes.Package("triton", f"{newest.triton}.0")])
    world.set(**offline_settings | {"PIP_NO_INDEX": None})

    first = world.user.run("install", "--backend", "cpu")
    assert f"{newest.title} cannot be used: it failed its smoke fine-tune" in first.stderr
    assert f"(torch {real_lock.versions['torch']}) is active" in first.stdout
    world.vendors.sent.clear()
    second = world.user.json("install")
    assert (second["changed"], second["evidence"]["passed"]) == (False, True)
    assert set(world.vendors.sent) <= {"index.html"}
