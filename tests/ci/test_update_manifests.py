import json
import shutil
import sys
from datetime import date
from pathlib import Path

import pytest
import tomli

from ci.loopback import serve
from tests.support import indexes
from tests.support.cli import REPOSITORY, machine_file
from tests.support.planning import manifests
from trainready.core.versions import within
from trainready.hardware.manifests import load_manifests

PAGES = Path(__file__).with_name("pages")
PYTORCH, AMD = "download.pytorch.org/whl", "stable.repo.amd.com/rocm/whl-next"
TAGS = {
    "linux-x86_64": "manylinux_2_28_x86_64",
    "linux-aarch64": "manylinux_2_28_aarch64",
    "windows-x86_64": "win_amd64",
    "windows-aarch64": "win_arm64",
    "macos-aarch64": "macosx_14_0_arm64",
}
LINUX, BOTH = ["linux-x86_64"], ["linux-x86_64", "windows-x86_64"]


class Vendors:
    def __init__(self, user, served):
        self.user, self.served, self.path = user, served, user.folder / "manifests/torch.toml"
        self.path.parent.mkdir()
        shutil.copy(PAGES / "torch.toml", self.path)
        self.publish(f"{PYTORCH}/cpu", "2.16.0+cpu", triton=None)
        self.publish(f"{PYTORCH}/cu132", "2.16.0+cu132", BOTH)
        self.publish(AMD, "2.16.0+rocm10.2.0", devices=["gfx1100", "gfx1151"])
        shutil.copy(PAGES / "variants.html", served.root / PYTORCH / "index.html")

    def publish(self, index, version, platforms=LINUX, *, triton="3.9.0", devices=(), pythons=(311, 315)):
        requires = [f'amd-torch-device-{device}; extra == "device-{device}"' for device in devices]
        wheels = [
            indexes.torch(
                version,
                requires + [f"triton~={triton}"] * bool(triton and platform.startswith("linux")),
                tag=f"cp{python}-cp{python}-{TAGS[platform]}",
            )
            for platform in platforms
            for python in pythons
        ]
        indexes.publish(self.served.root / index, wheels, metadata=index != AMD)  # AMD's are read by ranges

    def update(self, *arguments, status=0, mirror=None):
        return self.user.run(
            "--only=torch",
            "--manifests",
            self.path.parent,
            *arguments,
            command=[sys.executable, REPOSITORY / "ci/update_manifests.py"],
            status=status,
            TRAINREADY_MIRROR=mirror or self.served.url,
        )

    def written(self, table="build"):
        assert self.update("--write").stdout
        assert not self.update().stdout, "a second run proposes nothing"
        load_manifests(self.path.parent)
        return {row["id"]: row for row in tomli.loads(self.path.read_text())[table]}

    def planned(self, name):
        arguments = "--offline", "--machine", machine_file(name)
        return self.user.json("plan", *arguments, TRAINREADY_MANIFESTS=str(self.path.parent))["torch_version"]


@pytest.fixture
def vendors(user):
    user.env = {name: value for name, value in user.env.items() if not name.lower().endswith("_proxy")}
    with serve(user.folder / "mirror") as served:
        yield Vendors(user, served)


def test_what_is_no_release_of_ours_is_not_proposed(vendors):
    for version in ("2.17.0.dev20270101+cpu", "2.17.0rc1+cpu", "2.16.0+cpu.cxx11.abi", "1.13.1+cpu"):
        vendors.publish(f"{PYTORCH}/cpu", version)
    done = vendors.update()
    assert (done.stdout, done.stderr) == ("", "Nothing to propose for torch.toml.\n")


def test_the_diff_holds_only_what_changed_and_is_not_applied(vendors):
    vendors.publish(f"{PYTORCH}/cpu", "2.16.0+cpu", ["windows-x86_64"])
    assert [line for line in vendors.update().stdout.splitlines() if line[0] in "+-"] == [
        "--- a/manifests/torch.toml",
        "+++ b/manifests/torch.toml",
        '-platforms = ["linux-x86_64"]',
        '+platforms = ["linux-x86_64", "windows-x86_64"]',
        '-source = "a report"',
        "-checked = 2026-01-01",
        f'+source = "a report; widened from https://{PYTORCH}/cpu"',
        f"+checked = {date.today()}",
    ]
    assert vendors.path.read_text() == (PAGES / "torch.toml").read_text()


def test_a_new_torch_widens_its_rows_and_is_planned(vendors):
    vendors.publish(f"{PYTORCH}/cpu", "2.17.0+cpu", triton=None, pythons=(312, 316))
    vendors.publish(f"{PYTORCH}/cu132", "2.17.0+cu132", BOTH, triton="3.10.0", pythons=(312, 316))

    release = vendors.written("release")["2.17.0"]

    assert (release["python"], release["triton"]) == (["3.12", "3.16"], "3.10")
    text = vendors.path.read_text()
    assert 'torch = ["2.16", "2.17"] # a remark on the range\n' in text
    assert '# A remark on the row.\n[[build]]\nid = "cu132"' in text
    assert 'default_index = { linux-x86_64 = ["2.16", "2.16"] }' in text
    assert vendors.planned("h100-linux-driver-580") == "2.17.0+cu132"


def test_a_row_is_not_widened_to_a_platform_that_lacks_the_wheel(vendors):
    vendors.publish(f"{PYTORCH}/cu132", "2.17.0+cu132")
    rows = vendors.written()
    assert rows["cu132"]["torch"] == ["2.16", "2.16"]
    assert rows["cu132-2.17.0"]["platforms"] == LINUX


def test_a_new_variant_borrows_its_targets_and_says_so(vendors):
    vendors.publish(f"{PYTORCH}/cu136", "2.16.0+cu136", BOTH)
    row = vendors.written()["cu136"]
    assert (row["runtime"], row["platforms"], row["targets"]) == ("13.6", BOTH, ["sm_80", "sm_90"])
    assert (row["status"], row["checked"]) == ("inferred", date.today())
    assert row["source"] == f"https://{PYTORCH}/cu136; the targets from cu132"
    assert "default_index" not in row


def test_a_new_rocm_takes_its_devices_and_triton_from_the_wheel(vendors):
    devices = ["gfx90a", "gfx1151", "gfx1310"]
    vendors.publish(AMD, "2.16.0+rocm10.3.0", BOTH, triton="3.10.0", devices=devices, pythons=(312, 313))
    row = vendors.written()["amd-rocm10.3"]
    assert (row["targets"], row["triton"], row["python"]) == (devices, "3.10", ["3.12", "3.13"])
    assert vendors.planned("strix-halo-linux-small-carveout") == "2.16.0+rocm10.3.0"


def test_a_build_that_its_index_lacks_is_reported_and_kept(vendors):
    shutil.rmtree(vendors.served.root / PYTORCH / "cu132")
    vendors.publish(f"{PYTORCH}/cu132", "2.16.0+cu132")
    done = vendors.update("--write")
    assert "lacking: cu132 lists torch 2.16.0 for windows-x86_64" in done.stderr
    assert not done.stdout


def test_an_index_that_refuses_is_not_checked_and_the_others_still_count(vendors):
    shutil.rmtree(vendors.served.root / AMD)
    vendors.publish(f"{PYTORCH}/cu136", "2.16.0+cu136")
    for status, why in ((403, "it lists no torch"), (503, "cannot reach")):
        vendors.served.missing_status = status
        done = vendors.update(status=1)
        assert f"not checked: https://{AMD}: {why}" in done.stderr
        assert "lacking" not in done.stderr
        assert '+id = "cu136"' in done.stdout
        assert "\n-" not in done.stdout


def test_nothing_changes_when_nothing_answers(vendors):
    vendors.served.credentials = "me:right"
    done = vendors.update("--write", status=1, mirror=vendors.served.url.replace("://", "://me:secret@"))
    assert done.stderr.count("not checked") == 4
    assert "secret" not in done.stderr
    assert vendors.path.read_text() == (PAGES / "torch.toml").read_text()


def test_a_release_whose_metadata_cannot_be_read_is_not_guessed(vendors):
    vendors.publish(AMD, "2.17.0+rocm10.3.0", devices=["gfx1151"])
    vendors.served.ranges = False
    done = vendors.update(status=1)
    assert "its metadata cannot be read" in done.stderr
    assert not done.stdout


def test_a_broken_manifest_is_bad_input(vendors):
    vendors.path.write_text("[[release]]\nid = 2")
    assert "cannot read the manifest" in vendors.update(status=2).stderr


@pytest.mark.slow
def test_the_real_manifest_takes_a_new_torch_on_every_index(vendors):
    shutil.copy(REPOSITORY / "manifests/torch.toml", vendors.path)
    for row in manifests().build:
        served = [release.id for release in manifests().release if within(release.id, row.torch)]
        for torch in (served[-1], "9.0.0"):
            version = f"{torch}+{row.label}" if row.label else torch
            devices = row.targets if row.per_device else ()
            vendors.publish(row.index.partition("://")[2], version, row.platforms, devices=devices)
    comments = [line for line in vendors.path.read_text().splitlines() if line.startswith("#")]

    assert vendors.written().keys() >= {row.id for row in manifests().build}

    assert [line for line in vendors.path.read_text().splitlines() if line.startswith("#")] == comments
    assert vendors.planned("apple-m2-pro-macos-15") == "9.0.0"
    assert vendors.planned("arc-b580-linux") == "9.0.0+xpu"


def test_missing_hashes_are_filled_in_and_those_on_record_are_only_compared(user):
    (folder := user.folder / "manifests").mkdir()
    shutil.copy(REPOSITORY / "manifests/llama.toml", folder)
    tag, rows = manifests().llama[0].id, {row.id: row for row in manifests().llama_asset}
    text = (folder / "llama.toml").read_text()
    (folder / "llama.toml").write_text(text.replace(f'sha256 = "{rows["linux-rocm"].sha256}"\n', ""))
    published = {row.file: row.sha256 or "a" * 64 for row in rows.values()}
    published |= {row.runtime_file: row.runtime_sha256 for row in rows.values() if row.runtime_file}
    published[rows["linux-cpu"].file] = "b" * 64
    assets = [
        {"name": name.replace("{tag}", tag), "digest": f"sha256:{it}"} for name, it in published.items()
    ]
    answer = user.folder / "mirror/api.github.com/repos/ggml-org/llama.cpp/releases/tags" / tag
    answer.parent.mkdir(parents=True)
    answer.write_text(json.dumps({"assets": assets}))

    updater = [sys.executable, REPOSITORY / "ci/update_manifests.py"]
    said = user.run("--only=hashes", "--write", "--manifests", folder, command=updater, status=1).stderr
    assert said.count("not checked:") == 1 and "gives another hash than the manifest" in said
    after = {row.id: row.sha256 for row in load_manifests(folder).llama_asset}
    assert after == {name: row.sha256 or "a" * 64 for name, row in rows.items()}
