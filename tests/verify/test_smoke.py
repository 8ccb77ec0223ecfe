"""The manager's side of a runtime that dies or hangs."""

import os
import signal
import time

import psutil
import pytest

from tests.support.cli import overwrite
from trainready.matrix import evidence_files

pytestmark = [pytest.mark.slow, pytest.mark.linux]


def plant_in_rope(user, statement):
    path = user.site_packages() / "trainready_kernels/rope.py"
    overwrite(path, f"{path.read_text()}\ndef rope(*_):\n    import os, time\n    {statement}\n")


def failed(evidence):
    return [(check["name"], check["detail"]) for check in evidence["checks"] if check["status"] == "failed"]


def test_verify_runs_anew_and_stores_what_it_prints(tiny_env):
    before = (tiny_env.environment() / "evidence.json").read_text()
    done = tiny_env.run("verify", "--json")
    assert done.stdout == (tiny_env.environment() / "evidence.json").read_text() != before


def test_a_killed_runtime_is_named(tiny_env):
    overwrite(tiny_env.site_packages() / "torch/__init__.py", "import os; os.kill(os.getpid(), 9)")
    evidence = tiny_env.json("verify", status=1)
    assert failed(evidence) == [("imports", "the runtime was killed (SIGKILL) in the check `imports`")]
    assert tiny_env.json("list")["environments"][0]["verified"] is True  # a kill says nothing against it


def test_a_hang_is_named_and_stopped(tiny_env):
    overwrite(tiny_env.site_packages() / "torch/__init__.py", "import time; time.sleep(600)")
    done = tiny_env.run("verify", "--timeout", "3", status=1)
    assert "the runtime hung in the check `imports`, and was stopped after 3 s" in done.stderr


def test_a_crash_in_triton_switches_it_off_with_a_warning(installed):
    plant_in_rope(installed, "os.kill(os.getpid(), 11)")
    done = installed.run("verify")
    assert "warning: Triton is switched off: the runtime crashed (SIGSEGV) in the check `rope`" in done.stdout
    assert "Kernels   PyTorch operations\n" in done.stdout


def test_a_crash_with_no_fallback_fails(tiny_env):
    overwrite(tiny_env.site_packages() / "torch/__init__.py", "import os; os.abort()")
    evidence = tiny_env.json("verify", status=1)
    assert failed(evidence) == [("imports", "the runtime crashed (SIGABRT) in the check `imports`")]
    assert tiny_env.json("list")["environments"][0]["verified"] is False


def test_a_cpu_torch_on_a_gpu_plan_is_the_wrong_device(installed):
    record = installed.environment() / "environment.json"
    record.write_text(record.read_text().replace('"backend": "cpu"', '"backend": "rocm"'))
    ((name, detail),) = failed(installed.json("verify", status=1))
    assert name == "device"
    assert "CPU" in detail


def test_the_runtime_does_not_outlive_a_killed_manager(installed):
    overwrite(installed.site_packages() / "torch/__init__.py", "import time; time.sleep(600)")
    with installed.start("verify") as manager:
        while not (children := psutil.Process(manager.pid).children()):
            time.sleep(0.05)
        time.sleep(1)
        os.kill(manager.pid, signal.SIGKILL)
    for _ in range(600):
        if not children[0].is_running() or children[0].status() == psutil.STATUS_ZOMBIE:
            return
        time.sleep(0.05)
    pytest.fail("the runtime is still there")


def test_another_environment_is_verified_and_left_as_it_was(installed, user):
    venv = installed.environment()
    for path in [*installed.site_packages().glob("trainready_*"), venv / "in-use"]:
        path.rename(installed.folder / path.name)

    def contents():
        return {path: path.lstat().st_mtime_ns for path in venv.rglob("*")}

    before = contents()
    evidence = user.json(
        "verify", "--python", venv, "--backend", "cpu", TRAINREADY_HOME=str(user.folder / "no")
    )
    assert (evidence["passed"], evidence["kernels"]) == (True, "interpreter")
    assert contents() == before
    assert not (user.folder / "no").exists()


def test_what_is_no_python_fails_with_a_message(user):
    assert "there is no Python at absent" in user.run("verify", "--python", "absent", status=2).stderr
    assert "the runtime ended with status 1" in user.run("verify", "--python", "/bin/false", status=1).stderr


@pytest.mark.slow
def test_bench_times_three_contenders_and_writes_evidence(installed):
    shapes = installed.site_packages() / "trainready_runtime/bench/shapes.py"
    smaller = "SHAPES['SmolLM2-135M'] = llama(2, 192, 512, 3, 1, 2048, tied=True)"  # the whole takes minutes
    overwrite(shapes, f"{shapes.read_text()}\n{smaller}\n")
    shown = installed.run("bench", "--output", "timed.json").stdout
    evidence = evidence_files.read_evidence(installed.folder / "timed.json")
    timed = evidence.benchmark.contenders
    assert list(timed) == ["trainready", "transformers + PEFT", "the limit"]
    assert all(f"{each.seconds:.3f}" in shown for each in timed.values())
    assert "our own backward pass" in timed["trainready"].path and timed["trainready"].path in shown
    assert str(installed.folder) not in (installed.folder / "timed.json").read_text()
    assert "exists" in installed.run("bench", "--output", "timed.json", status=2).stderr
