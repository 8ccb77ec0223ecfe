"""An environment is built on a login node, and verified and activated by its first use on a compute node."""

import json

import pytest
from msgspec.structs import replace

from tests.support import indexes
from tests.support.cli import machine_file
from tests.support.fake_machine import inside, needs_bubblewrap
from tests.support.planning import case, machine_of, manifests, plan_of
from trainready.env.first_use import Unsuited, adapt_record
from trainready.env.store.generation import Record
from trainready.hardware.detect.presets import preset_machine
from trainready.resolve.request import Request
from trainready.resolve.resolver import resolve

OFFLINE = ["bwrap", "--dev-bind", "/", "/", "--unshare-net"]


def record_for(name):
    plan = resolve(preset_machine(name, manifests()), Request(), manifests())
    archs = tuple(gpu.arch for gpu in plan.gpus)
    return Record(
        created="",
        request=plan.request,
        candidate=plan.candidates[0],
        python="3.12",
        runtime="",
        archs=archs,
        os="linux",
    )


def test_the_node_adds_the_mask_that_only_it_can_know():
    snapshot, built = case("r9700-two-linux-igpu-last"), record_for("R9700")
    assert "HIP_VISIBLE_DEVICES" not in built.candidate.env
    here = adapt_record(built, machine_of(snapshot), manifests())
    assert (
        here.candidate.env["HIP_VISIBLE_DEVICES"]
        == plan_of(snapshot).candidates[0].env["HIP_VISIBLE_DEVICES"]
    )


@pytest.mark.parametrize(
    ("name", "node"), [("B300", "b300-container-one-of-eight"), ("MI355X", "mi355x-container-one-of-eight")]
)
def test_a_job_with_one_gpu_of_eight_suits_and_leaves_no_mask_for_later_jobs(name, node):
    built = record_for(name)
    assert replace(adapt_record(built, machine_of(case(node)), manifests()), masks={}) == built


@pytest.mark.parametrize(
    ("name", "node", "reason"),
    [
        ("H100", "cpu-vm-virtual-display-with-toolkit", "this machine has no GPU"),
        ("H100", "tesla-t4-notebook-container-driver-550", r"is sm_90, and this machine has .*sm_75"),
        ("H100", "mi325x-eight-linux-no-rocm", "gfx942"),
        ("RTX 5090", "rtx-5090-x2-linux-driver-570-nvcc-12.4", "it needs driver 580"),
        ("RX 7900 XTX", "rx7900xtx-linux-kfd-denied", "/dev/kfd"),
    ],
)
def test_a_node_that_it_does_not_suit_is_told_why(name, node, reason):
    with pytest.raises(Unsuited, match=reason):
        adapt_record(record_for(name), machine_of(case(node)), manifests())


def test_a_login_node_is_shown_the_way_to_a_gpu_build():
    (refusal,) = plan_of(case("cpu-vm-virtual-display-with-toolkit"), backend="cuda").findings
    assert "trainready install --for NAME" in refusal.fix


@pytest.mark.linux
def test_another_platform_is_sent_to_a_bundle(user):
    said = user.run(
        "install", "--machine", machine_file("strix-halo-windows-adrenalin-only"), status=3
    ).stderr
    assert "is windows-x86_64" in said and "trainready bundle" in said
    assert not user.home.exists()


@pytest.mark.slow
@pytest.mark.linux
@needs_bubblewrap
def test_of_jobs_that_start_together_with_no_network_one_verifies(tiny_env):
    (tiny_env.folder / "node.json").write_text(tiny_env.run("snapshot").stdout)
    built = tiny_env.json("install", "--machine", "node.json", "--backend", "cpu")
    assert (built["environment"], built["evidence"], built["built_for"]) == (2, None, "node.json")
    assert tiny_env.active() == 1

    script = "import sys; print(sys.prefix)"
    offline = [*OFFLINE, *tiny_env.command]
    jobs = [tiny_env.start("run", "python", "-c", script, command=offline) for _ in range(3)]
    results = [job.communicate() for job in jobs]
    assert [stdout.strip() for stdout, _ in results] == [str(tiny_env.environment(2))] * 3, results
    assert sum("since this is its first use" in stderr for _, stderr in results) == 1
    assert tiny_env.active() == 2
    assert tiny_env.json("install", "--machine", "node.json")["changed"] is False


@pytest.mark.slow
@pytest.mark.linux
@needs_bubblewrap
def test_the_login_node_keeps_a_gpu_build_up_to_date_and_cannot_use_it(user):
    candidate = record_for("RX 6900 XT").candidate
    packages = [*indexes.vendor_packages(candidate), *indexes.common_packages(candidate)]
    wheels = indexes.wheelhouse(user.folder / "wheels", [*packages, indexes.Package("extra", "1")])
    user.env |= {"PIP_FIND_LINKS": str(wheels), "PIP_NO_INDEX": "1", "UV_PYTHON_DOWNLOADS": "never"}
    said = user.run("install", "--for", "rx 6900 xt", "--without", "llama-cpp").stdout
    assert f"(torch {candidate.version}) is built, and not verified yet" in said

    (user.folder / "rows.jsonl").write_text('{"text": "a"}\n')
    train = ["train", "--model", "any/model", "--data", "rows.jsonl", "--output", "run"]
    for command in (["run", "python"], ["env"], ["verify"], train):
        refusal = user.run(*command, status=3)
        assert "was built for rx 6900 xt" in refusal.stderr and "has no GPU" in refusal.stderr
        assert not refusal.stdout
    assert "cannot be tested on this machine" in user.run("doctor", "--fix", status=2).stderr

    again = user.json("install")
    assert (again["changed"], again["backend"], again["built_for"]) == (False, "rocm", "rx 6900 xt")
    assert user.json("plan", "--offline")["backend"] == "rocm"
    assert user.json("add", "extra") == {
        "format": 1, "environment": 2, "changed": True, "added": {"extra": "1"}, "removed": {}
    }  # fmt: skip
    assert [each["number"] for each in user.json("list")["environments"]] == [2]

    # This torch is an empty package, so its verification fails.
    node = inside(case("rx6900xt-linux-nixos"), user.folder / "machine")
    assert "failed its verification on this node" in user.run("env", command=node, status=1).stderr
    assert user.active() is None
    evidence = user.environment(2) / "evidence.json"
    evidence.write_text(json.dumps(json.loads(evidence.read_text()) | {"blame": "build"}))
    repeated = user.run("env", command=node, status=1).stderr
    assert "takes the next build" in repeated and "first use" not in repeated
    assert "already has" not in user.run("install", status=1).stderr  # the wheelhouse has no other
