import json
import re
import socket

import pytest

from tests.support.cli import MACHINES, machine_file
from tests.support.planning import machine_of, manifests, plan_of
from trainready.doctor.diagnosis import Case
from trainready.doctor.observation import Observation
from trainready.doctor.report import Anonymizer, write_report
from trainready.hardware.snapshot import read_snapshot


@pytest.mark.parametrize("path", sorted(MACHINES.glob("*/*.json")), ids=lambda path: path.stem)
def test_a_report_plans_as_its_machine_did_without_its_serial_numbers(tmp_path, monkeypatch, path):
    monkeypatch.setenv("USER", "amd")  # a name that is also a word of the snapshot
    original = json.loads(path.read_text())
    plan = plan_of(original)
    write_report(
        tmp_path / "r.json",
        read_snapshot(path),
        Case(Observation(path=""), plan, manifests()),
        plan.findings,
        "",
    )
    text = (tmp_path / "r.json").read_text()
    replayed = plan_of(json.loads(text))

    def summary(plan):
        gpus = [(gpu.name, gpu.arch, gpu.memory_bytes, gpu.hidden_by) for gpu in plan.machine.gpus]
        return (
            gpus,
            plan.selected,
            [each.version for each in plan.candidates],
            [each.code for each in plan.findings],
        )

    assert summary(replayed) == summary(plan)
    for uuid in filter(None, (gpu.uuid for gpu in machine_of(original).gpus)):
        digits = uuid[4:].replace("-", "")
        if digits.strip("0"):
            assert uuid not in text
            assert f"unique_id {int(digits, 16)}\\n" not in text


@pytest.mark.slow
def test_a_report_names_nobody_and_replays_the_findings(tiny_env):
    secrets = [
        "hunter2pass",
        "hf_abcdefghijklmnop",
        "s3cr3t-of-mine",
        "wheels.corp.example",
        "alice",
        socket.gethostname(),
    ]
    with (tiny_env.home / "trainready.log").open("a") as log:
        log.write(f"fetch https://alice:{secrets[0]}@{secrets[3]}/x with {secrets[1]} and {secrets[2]}\n")
        log.write(
            f"cannot reach {secrets[3]}:443; see /home/alice/x, /data/alice/y\n"
            f"alice@{secrets[5]} on {secrets[5]}\n"
        )
    (tiny_env.site_packages() / "numpy/__init__.py").unlink()

    live = tiny_env.json("doctor", "--report", "report.json", status=1, USER="alice", MY_TOKEN=secrets[2])
    text = (tiny_env.folder / "report.json").read_text()
    assert [secret for secret in secrets[:5] if secret in text] == []
    # A short host name is also part of other words, as `vm` is of `tvm`.
    assert not re.search(rf"\b{re.escape(secrets[5])}\b", json.loads(text)["log"])
    assert {"platform", "plan", "findings", "log"} <= json.loads(text).keys()

    elsewhere = tiny_env.json(
        "doctor", "--machine", "report.json", status=1, TRAINREADY_HOME=str(tiny_env.folder / "no")
    )
    assert elsewhere["findings"] == live["findings"]


def test_a_plain_snapshot_replays_the_machines_findings(user):
    found = user.json("doctor", "--machine", machine_file("rx7900xtx-linux-kfd-denied"), status=1)["findings"]
    assert [each["code"] for each in found] == ["device-permission"]
    assert "cannot write" in user.run("doctor", "--report", "absent/report.json", status=2).stderr


def test_a_short_host_name_is_removed_and_longer_words_stay(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "vm")
    log = "on vm, VM and /data/vm-1/run_vm.log: llvm, nvme, apache-tvm-ffi"
    expected = "on <host>, <host> and /data/<host>-1/run_<host>.log: llvm, nvme, apache-tvm-ffi"
    assert Anonymizer([]).log(log) == expected


def test_a_host_named_as_a_package_leaves_the_requirements_whole(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "torch")
    seen = {"requires": ["torch >=2.0"], "path": "/mnt/torch/env"}
    assert Anonymizer([]).value(seen) == {"requires": ["torch >=2.0"], "path": "/mnt/<host>/env"}
