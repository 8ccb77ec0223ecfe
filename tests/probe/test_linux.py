import pytest

from tests.probe.stand_ins import tool
from tests.support.fake_machine import inside, needs_bubblewrap
from tests.support.planning import case
from trainready.hardware.probe import tools

pytestmark = pytest.mark.linux


@needs_bubblewrap
def test_the_live_probe_reads_kfd_and_pci(user):
    command = inside(case("rx6700xt-linux-arch-igpu-first"), user.folder / "machine")
    plan = user.json("plan", "--offline", command=command)
    gpus = [(gpu["arch"], gpu["selected"], gpu["memory_bytes"] // 2**30) for gpu in plan["machine"]["gpus"]]
    assert gpus == [("gfx1036", False, 30), ("gfx1031", True, 11)]
    assert (plan["backend"], plan["env"]["HIP_VISIBLE_DEVICES"]) == ("rocm", "1")
    assert "probe-failed" not in {finding["code"] for finding in plan["findings"]}


@pytest.mark.slow
@needs_bubblewrap
def test_tools_that_hang_or_crash_are_reported_and_the_plan_stands(user):
    tool(user.folder / "tools", "rocminfo", "exec sleep 600")
    tool(user.folder / "tools", "hipconfig", "kill -SEGV $$")
    command = inside(case("rx6900xt-linux-nixos"), user.folder / "machine")
    plan = user.json("plan", "--offline", command=command, PATH=f"{user.folder}/tools:{user.env['PATH']}")
    assert plan["targets"] == ["gfx1030"]
    assert [finding["message"] for finding in plan["findings"] if finding["code"] == "probe-failed"] == [
        "`rocminfo` did not answer in time; other evidence was used",
        "`hipconfig --version` crashed (exit status -11); other evidence was used",
    ]


def test_tools_run_side_by_side_and_cannot_hold_or_flood_the_probe(tmp_path):
    results = tools.run_together(
        {
            # Each waits for the other, so they finish only if they run at once.
            "a": [tool(tmp_path, "a", f"touch {tmp_path}/1; until [ -e {tmp_path}/2 ]; do :; done; echo a")],
            "b": [tool(tmp_path, "b", f"touch {tmp_path}/2; until [ -e {tmp_path}/1 ]; do :; done; echo b")],
            "daemon": [tool(tmp_path, "daemon", "sleep 20 & printf 'caf\\351'")],
            "flood": [tool(tmp_path, "flood", "exec yes")],
            "absent": [str(tmp_path / "absent")],
        }
    )
    assert [results[key].stdout for key in ("a", "b", "daemon")] == ["a\n", "b\n", "caf\ufffd"]
    assert (results["flood"].exit, len(results["flood"].stdout)) == (-9, tools.MAX_OUTPUT_BYTES)
    assert results["absent"].exit == 126
