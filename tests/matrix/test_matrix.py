import json
import shutil
import socket
import sys
from xml.etree import ElementTree

import pytest

from tests.support import indexes
from tests.support.cli import REPOSITORY
from tests.support.planning import manifests
from trainready.env.runtime_wheel import kernels_hash
from trainready.hardware.detect.presets import preset_machine
from trainready.resolve.request import Request
from trainready.resolve.resolver import resolve

pytestmark = pytest.mark.slow

H100 = "evidence/sm_90-linux-x86_64.json"


@pytest.fixture
def ci(user):
    """A copy of the evidence to spoil."""
    shutil.copytree(REPOSITORY / "ci/evidence", user.folder / "ci/evidence")
    (user.folder / "docs/start").mkdir(parents=True)
    for name in ("ci/matrix.json", "docs/start/status.md"):
        shutil.copy(REPOSITORY / name, user.folder / name)
    return user.folder / "ci"


def script(name):
    return [sys.executable, str(REPOSITORY / "ci" / name)]


def rows(user, *arguments, **options):
    return {
        row["preset"]: row for row in user.json("matrix", "--profile", "base", *arguments, **options)["rows"]
    }


def test_the_support_table_and_the_baseline_are_current(user):
    user.run("--check", command=script("support_table.py"))
    user.run("matrix", "--offline", "--check")


def test_each_row_has_the_level_of_its_evidence(user):
    levels = {name: row["level"] for name, row in rows(user, "--offline").items()}
    assert [name for name, level in levels.items() if level == "verified"] == [
        "sm_90-linux-x86_64",
        "cpu-linux-x86_64",
    ]
    assert {
        "gfx1100-linux-x86_64": "emulated",
        "gfx1151-linux-x86_64": "emulated",
        "gfx1201-wsl-x86_64": "emulated",
        "gfx942-linux-x86_64": "emulated",
        "gfx1101-linux-x86_64": "compiled",
        "gfx1030-linux-x86_64": "compiled",
        "gfx1100-windows-x86_64": "planned",
        "gfx942-windows-x86_64": "unsupported",
        "gfx803-linux-x86_64": "unsupported",
        "apple-macos-aarch64": "resolved",
    }.items() <= levels.items()


@pytest.mark.parametrize("loss", ["evidence", "kernels", "triton", "manifest"])
def test_check_fails_on_a_row_that_lost_a_level(user, ci, loss):
    compiled = next(path for path in ci.glob("evidence/compiled/*") if "gfx942" in path.read_text())
    if loss == "evidence":
        (ci / H100).unlink()
    elif loss == "manifest":
        (user.home / "manifests").mkdir(parents=True)
        quirk = 'id = "q"\narchs = ["gfx942"]\nreject = true\nreason = "r"\nstatus = "reported"\nsource = "s"'
        (user.home / "manifests/q.toml").write_text(f"[[quirk]]\n{quirk}\nchecked = 2026-12-25")
    else:
        compiled.write_text(json.dumps(json.loads(compiled.read_text()) | {loss: "3.0"}))
    row = "sm_90-linux-x86_64 base" if loss == "evidence" else "gfx942-linux-x86_64 base"

    done = user.run(
        "matrix", "--offline", "--check", "--format", "junit", "--evidence", ci / "evidence", status=1
    )
    assert f"{row}: it was " in done.stderr
    assert ElementTree.fromstring(done.stdout).find(f"testcase[@name='{row}']/failure") is not None
    if loss != "manifest":
        assert (
            "is stale"
            in user.run("--check", "--root", ".", command=script("support_table.py"), status=1).stderr
        )


@pytest.mark.parametrize(
    ("forgery", "cause"),
    [
        ({"passed": False}, "it did not pass"),
        ({"checks": []}, "no passed check `device`"),
        ({"losses": [5.0, 4.5]}, "did not fall by a fifth"),
        ({"losses": [5.0, None, 1.0]}, "did not fall by a fifth"),
        ({"losses": [0, 0]}, "did not fall by a fifth"),
        ({"created": "banana"}, "it has no date"),
        ({"device": "rocm", "arch": "gfx803"}, "the matrix has no row"),
        ({"targets": {}}, "missing required field"),
        ({"rows": None}, "Expected `array`"),
        ({"targets": {}, "triton": "3.9.0", "kernels": "old", "complete": True}, "of other kernels"),
        ({"arch": "gfx942"}, "an architecture of cuda"),
        ({"arch": "sm_999"}, "the matrix has no row"),
        ({"format": None}, "no `format` number"),
    ],
)
def test_a_record_that_is_invalid_is_not_filed(user, ci, forgery, cause):
    (user.folder / "run.json").write_text(json.dumps(json.loads((ci / H100).read_text()) | forgery))
    assert (
        cause in user.run("run.json", "--folder", "new", command=script("add_evidence.py"), status=2).stderr
    )
    assert not (user.folder / "new").exists()


@pytest.mark.parametrize(("error", "tolerance"), [(9, 0), (99, None), (None, 0.1)])
def test_a_check_outside_its_tolerance_is_no_evidence(user, ci, error, tolerance):
    record = json.loads((ci / H100).read_text())
    next(each for each in record["checks"] if each["name"] == "adapter_gradients").update(
        error=error, tolerance=tolerance
    )
    (ci / H100).write_text(json.dumps(record))
    assert (
        "not within a tolerance"
        in user.run("matrix", "--offline", "--evidence", ci / "evidence", status=2).stderr
    )


def test_filing_more_takes_no_level_from_another_row(user, ci):
    filed = json.loads(
        next(path for path in ci.glob("evidence/compiled/*") if "gfx942" in path.read_text()).read_text()
    )
    (user.folder / "c.json").write_text(
        json.dumps(filed | {"complete": True, "targets": {"gfx1152": {"passed": True}}})
    )
    row = rows(user, "--offline")["xe2-linux-x86_64"] | {"resolution": "resolved"}
    (user.folder / "m.json").write_text(json.dumps({"format": 1, "rows": [row]}))
    user.run("c.json", "m.json", "--folder", ci / "evidence", command=script("add_evidence.py"))
    found = rows(user, "--offline", "--check", "--evidence", ci / "evidence")
    assert [found[f"{arch}-linux-x86_64"]["level"] for arch in ("gfx1152", "xe2")] == ["compiled", "resolved"]


def test_a_filed_record_verifies_its_own_row_only(user, ci):
    record = json.loads((ci / H100).read_text()) | {
        "device": "rocm",
        "arch": "gfx1151",
        "os": "windows",
        "host_arch": "AMD64",
    }
    (user.folder / "run.json").write_text(json.dumps(record), encoding="utf-16")
    user.run("run.json", "--folder", ci / "evidence", command=script("add_evidence.py"))
    found = rows(user, "--offline", "--evidence", ci / "evidence")
    assert [found[f"gfx1151-{system}-x86_64"]["level"] for system in ("windows", "wsl")] == [
        "verified",
        "emulated",
    ]


@pytest.mark.parametrize("stale", [{"kernels": "old"}, {"triton": "3.0.0"}], ids=str)
def test_a_stale_emulation_leaves_its_row_compiled(user, ci, stale):
    for path in ci.glob("evidence/emulated/gpus/gfx942-*"):
        path.write_text(json.dumps(json.loads(path.read_text()) | stale))
    done = user.run("matrix", "--offline", "--check", "--evidence", ci / "evidence", status=1)
    assert "gfx942-linux-x86_64 base: it was emulated, and is compiled now" in done.stderr
    assert ("the kernels have changed" in done.stderr) == ("kernels" in stale)


def under_wine(ci, **changes):
    run = json.loads((ci / "evidence/cpu-linux-x86_64.json").read_text())
    verification = run | {"os": "windows", "host_arch": "AMD64"} | changes
    return {"format": 1, "emulator": "Wine 8.0", "kernels": kernels_hash(), "verification": verification}


def test_a_run_under_wine_is_emulated_until_the_kernels_change(user, ci):
    (user.folder / "wine.json").write_text(json.dumps(under_wine(ci)))
    user.run("wine.json", "--folder", "new", command=script("add_evidence.py"))
    found = rows(user, "--offline", "--evidence", "new")
    levels_on_windows = {
        name: row["level"] for name, row in found.items() if row["level"] not in ("planned", "unsupported")
    }
    assert levels_on_windows == {"cpu-windows-x86_64": "emulated"}
    assert "Wine 8.0" in found["cpu-windows-x86_64"]["note"]

    (filed,) = (user.folder / "new").rglob("*.json")
    filed.write_text(json.dumps(json.loads(filed.read_text()) | {"kernels": "old"}))
    assert rows(user, "--offline", "--evidence", "new")["cpu-windows-x86_64"]["level"] == "planned"


def test_an_emulation_that_is_invalid_is_not_filed(user, ci):
    gpu = {"format": 1, "emulator": "amd_emulator", "triton": "3.9.0", "target": "gfx1101"}
    for record, cause in [
        (gpu | {"kernels": kernels_hash(), "passed": False}, "gfx1101 did not pass"),
        (gpu | {"kernels": "old", "passed": True}, "of other kernels"),
        (under_wine(ci, losses=[5.0, 4.5]), "did not fall by a fifth"),
        (under_wine(ci) | {"kernels": "old"}, "of other kernels"),
    ]:
        (user.folder / "run.json").write_text(json.dumps(record))
        done = user.run("run.json", "--folder", "new", command=script("add_evidence.py"), status=2)
        assert cause in done.stderr
    assert not (user.folder / "new").exists()


def test_the_formats_hold_the_same_rows(user):
    found = rows(user, "--offline")
    supported = [name for name, row in found.items() if row["level"] != "unsupported"]

    def text(kind):
        return user.run("matrix", "--offline", "--profile", "base", "--format", kind).stdout

    assert [job["preset"] for job in json.loads(text("github"))["include"]] == supported
    suite = ElementTree.fromstring(text("junit"))
    assert (int(suite.get("tests")), int(suite.get("skipped"))) == (len(found), len(found) - len(supported))
    assert len(text("table").splitlines()) == len(found) + 1
    assert text("markdown") in (REPOSITORY / "docs/start/status.md").read_text()


def test_an_index_that_does_not_answer_is_never_a_pass(user):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        (user.folder / "none").mkdir()
        found = rows(user, "--evidence", "none", TRAINREADY_MIRROR=url, PIP_INDEX_URL=url)
    assert {(row["level"], row["resolution"]) for row in found.values()} == {
        ("planned", "not checked"),
        ("unsupported", "not checked"),
    }


def test_rows_are_really_locked_and_a_missing_device_package_fails_the_check(user, ci):
    candidate = resolve(preset_machine("gfx1103", manifests()), Request(), manifests()).candidates[0]
    indexes.publish(
        indexes.index_of(user.folder / "mirror", candidate), indexes.vendor_packages(candidate, ["gfx1103"])
    )
    default = indexes.publish(user.folder / "default", indexes.common_packages(candidate), hashes=True)
    found = rows(user, "--check", status=1, PIP_INDEX_URL=default.as_uri())
    good, bad = found["gfx1103-linux-x86_64"], found["gfx1152-linux-x86_64"]
    assert (good["level"], good["resolution"]) == ("resolved", "resolved")
    assert (bad["level"], bad["resolution"]) == ("planned", "failed")
    assert "amd-torch-device-gfx1152" in bad["resolution_detail"]
