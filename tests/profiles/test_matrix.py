"""A profile's rows, and what earns them a level."""

import json
import shutil

import pytest
from msgspec.structs import replace

from ci.add_evidence import add
from tests.profiles.test_placing import ALL, placed
from tests.support.cli import REPOSITORY
from tests.support.planning import manifests
from trainready.core.errors import BadInput
from trainready.matrix.evidence_files import read_records
from trainready.matrix.rows import offline_rows

EVIDENCE = REPOSITORY / "ci/evidence"


def levels(*only, folder=EVIDENCE, known=None):
    rows = offline_rows(known or manifests(), read_records(folder), "", only)
    return {row.key.name: row.level for row in rows}


@pytest.mark.slow
def test_every_profile_has_rows_that_agree_with_its_plan(user):
    rows = user.json("matrix", "--offline")["rows"]
    assert {row["profile"] for row in rows} == {"base", *ALL}
    for row in (row for row in rows if row["preset"] == "gfx942-linux-x86_64" and row["place"]):
        plan = placed(row["preset"], row["profile"]).document()
        assert [row[name] for name in ("place", "image", "torch_version")] == [
            plan[name] for name in ("place", "image", "torch_version")
        ]
    verified = {(row["arch"], row["profile"]) for row in rows if row["level"] == "verified" and row["place"]}
    assert verified == {("cpu", name) for name in ("trl", "ray", "jax", "verl")}
    assert {row["level"] for row in rows if row["image"]} == {"planned"}


@pytest.mark.slow
def test_other_packages_void_a_lock():
    rows = tuple(replace(row, packages=("ray>=3",)) for row in manifests().profile if row.id == "ray")
    name = "sm_90-linux-x86_64 ray"
    assert levels("ray")[name] == "resolved"
    assert levels("ray", known=replace(manifests(), profile=rows))[name] == "planned"


@pytest.mark.slow
def test_only_a_check_that_passed_is_filed(tmp_path):
    folder, record = shutil.copytree(EVIDENCE, tmp_path / "evidence"), tmp_path / "run.json"
    run = json.loads((folder / "sm_90-linux-x86_64.json").read_text())
    trial = {name: run[name] for name in ("device", "arch", "os", "host_arch", "versions", "created")}
    trial |= {"name": "ray", "passed": True, "detail": "it ran", "seconds": 1}
    record.write_text(json.dumps(run | {"profiles": [trial, trial | {"name": "trl", "passed": False}]}))
    add([record], folder)
    found = levels("ray", "trl", folder=folder)
    assert [found[f"sm_90-linux-x86_64 {name}"] for name in ("ray", "trl")] == ["verified", "resolved"]
    record.write_text(json.dumps(run | {"profiles": [trial | {"name": "primus"}]}))
    with pytest.raises(BadInput, match="has no row"):
        add([record], folder)
