"""One installation on Windows, from install.ps1 to `uninstall`. The tests run in order, and share it.

Each start of torch is slow under Wine, so add a step here only for what differs on Windows.
Wine's drive holds no junctions, like an exFAT drive or a network share.
"""

import json
import re
import zipfile

import httpx
import pytest
import yaml
from gguf import GGUFReader
from transformers import LlamaConfig, LlamaForCausalLM, set_seed

from tests.data.tiny import chat, tiny_tokenizer
from tests.studio.running import until
from tests.support.cli import REPOSITORY
from tests.support.prepared import FOLDER
from tests.wine.account import HOME, LAUNCHER, WORK
from trainready.core import documents
from trainready.env.runtime_wheel import kernels_hash
from trainready.selfinstall.launcher import SIGNATURE

pytestmark = pytest.mark.timeout(1800)  # the first test also sets up Wine, and installs

STEPS = 80
RUN = "essai n° 1"
PYTHON = HOME / r"environments\1\Scripts\python.exe"
EVIDENCE = FOLDER / "evidence/wine.json"


@pytest.fixture(scope="module")
def installation(request, account, manager_wheel):
    """What install.ps1 showed. If every step passes, a record is left for ci/add_evidence.py."""
    EVIDENCE.unlink(missing_ok=True)
    shown = account.install(manager_wheel, "-ModifyPath", "-Without", "llama-cpp")
    verification = json.loads((account.home / "environments/1/evidence.json").read_bytes())
    yield shown

    steps = {name for name in vars(request.module) if name.startswith("test_")}
    ran_all = steps <= {item.name for item in request.session.items} and not account.home.exists()
    if ran_all and not request.session.testsfailed:
        record = {"emulator": account.prefix.version(), "kernels": kernels_hash()}
        EVIDENCE.parent.mkdir(exist_ok=True)
        documents.write(EVIDENCE, record | {"verification": verification})


@pytest.fixture
def windows(account, installation):
    """The account, with trainready installed."""
    return account


def test_the_installer_reaches_a_verified_environment(windows, installation):
    evidence = json.loads((windows.home / "environments/1/evidence.json").read_bytes())
    assert (evidence["passed"], evidence["device"]) == (True, "cpu")
    assert windows.json("list")["active"] == 1
    assert windows.stored_path() == str(LAUNCHER.parent)
    assert not (windows.home / "current").exists()
    assert re.search(rf"In an editor +{re.escape(str(PYTHON))}", installation)


def test_the_launcher_passes_arguments_and_the_exit_status_unchanged(windows):
    words = ["datasets>=4", "%PATH%", 'a "quoted" \\', "模型 é", "", "^&"]
    script = "import json, sys; print(json.dumps(sys.argv[1:])); sys.exit(7)"
    assert json.loads(windows.run("run", "--", "python", "-c", script, *words, status=7).stdout) == words


def test_the_users_python_settings_do_not_reach_the_manager(windows):
    (windows.work / "msgspec.py").write_text("raise SystemExit('a module of the user was imported')")
    assert windows.json("list", PYTHONPATH=str(WORK), PYTHONHOME=r"C:\nowhere")["active"] == 1
    (windows.work / "msgspec.py").unlink()


def test_powershell_finds_the_launcher_on_path_and_takes_the_environment(windows):
    path = windows.stored_path()
    script = (
        f"$env:PATH = '{path};' + $env:PATH; trainready env | Out-String | iex; (Get-Command python).Path"
    )
    assert str(PYTHON) in windows.powershell("-Command", script)


def test_a_reader_that_has_left_ends_the_command_in_silence(windows):
    script = (
        "import os, subprocess, sys\n"
        "reader, writer = os.pipe()\n"
        "os.close(reader)\n"
        "done = subprocess.run([sys.argv[1], 'list'], stdout=writer, stderr=subprocess.PIPE)\n"
        "print(done.returncode, done.stderr)"
    )
    assert windows.run("-c", script, LAUNCHER, program="python").stdout == "1 b''\n"


def test_the_workflows_portable_job_passes_without_torch(windows, manager_wheel):
    job = yaml.safe_load((REPOSITORY / ".github/workflows/tests.yml").read_text())["jobs"]["portable"]
    install, test = (step["run"] for step in job["steps"] if "run" in step)
    packages = install.removeprefix("python -m pip install --editable . ").split()
    uv, python = HOME / r"bootstrap-uv\uv.exe", WORK / r"portable\Scripts\python.exe"
    wheel = WORK / manager_wheel.relative_to(windows.work)
    windows.run("--no-cache", "venv", "portable", program=uv)
    windows.run("--no-cache", "pip", "install", "--python", python, wheel, *packages, program=uv)

    arguments = [*test.split()[1:], "-q", "-p", "no:cacheprovider"]
    done = windows.prefix.run(python, *arguments, cwd=REPOSITORY, env=job["env"])

    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def model_and_data(windows):
    tokenizer = tiny_tokenizer()
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    set_seed(0)
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes, **ids)).save_pretrained(
        windows.work / "modèle"
    )
    tokenizer.save_pretrained(windows.work / "modèle")
    rows = ({"messages": chat(f"Combien font {n} et 1 ?", f"Ça fait {n + 1}.")} for n in range(64))
    text = "".join(json.dumps(row, ensure_ascii=False) + "\r\n" for row in rows)
    (windows.work / "leçons.jsonl").write_bytes(text.encode())
    return "--model", "modèle", "--data", "leçons.jsonl"


def test_ctrl_c_saves_a_checkpoint_and_the_run_resumes(windows, model_and_data):
    console = windows.start("train", *model_and_data, "--output", RUN, "--max-steps", STEPS)
    console.expect(rf"step \d+/{STEPS}")
    console.press_ctrl_c()
    assert console.wait() == 130, console.text
    stopped_at = console.expect(r"The checkpoint of step (\d+) is kept")[1]

    resumed = windows.run("train", "--output", RUN, "--resume")

    assert f"Resuming after step {stopped_at}\n" in resumed.stderr
    lines = map(json.loads, (windows.work / RUN / "metrics.jsonl").read_bytes().splitlines())
    losses = [(line["step"], line["loss"]) for line in lines]
    assert [step for step, _ in losses] == list(range(1, STEPS + 1))
    assert losses[-1][1] < 0.9 * losses[0][1]


def test_the_run_exports_as_gguf(windows):
    exported = windows.json("export", RUN, "--output", "modèle fini.gguf")
    assert exported["output"] == str(WORK / "modèle fini.gguf")
    assert exported["check"]["deviation"] < exported["check"]["tolerance"]
    assert GGUFReader(windows.work / "modèle fini.gguf").fields["general.architecture"].contents() == "llama"


def test_studio_serves_its_page_and_ends_on_ctrl_c(windows):
    console = windows.start("studio", "--no-browser", "--port", 0)
    url, token = console.expect(r"(http://127\.0\.0\.1:\d+)/\?token=(\w+)\s").groups()
    headers = {"Authorization": f"Bearer {token}"}
    with httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=120) as client:
        assert "<html" in client.get("/").text
        (run,) = client.get("/api/runs").json()["runs"]
        assert (run["name"], run["status"], run["step"]) == (RUN, "finished", STEPS)
        assert client.get("/api/plan").json()["machine"]["os"] == "windows"  # from a child process
    console.press_ctrl_c()
    assert console.wait() == 0, console.text


def test_doctor_repairs_the_state_and_removes_a_failed_junction(windows):
    """A repair that rebuilds the environment would take minutes here."""
    (windows.home / "state.json").write_text('{"format": 1, "act')
    (windows.home / "current").mkdir()  # as the first release left it

    report = windows.json("doctor", "--fix")

    assert report["repaired"] != []
    # Wine lists no display adapter, and with long paths off this user's name leaves torch too little room.
    assert [each["code"] for each in report["findings"]] == ["probe-failed", "path-too-long"]
    assert windows.json("env")["python"] == str(PYTHON)
    assert not (windows.home / "current").exists()


def next_release(wheel, folder):
    """The same wheel with one more module in the manager."""
    folder.mkdir()
    with zipfile.ZipFile(wheel) as old, zipfile.ZipFile(folder / wheel.name, "w") as new:
        new.writestr("trainready/news.py", "")
        for name in old.namelist():
            more = b"trainready/news.py,,\n" if name.endswith("/RECORD") else b""
            new.writestr(name, old.read(name) + more)
    return folder / wheel.name


def test_an_update_replaces_the_launcher_while_it_runs(windows, manager_wheel):
    # The first release's launcher was a batch file, which manager.json named.
    record = windows.home / "manager.json"
    before = json.loads(record.read_bytes())
    record.write_text(json.dumps(before | {"launcher": str(LAUNCHER.with_suffix(".cmd"))}))
    (windows.home / "bin/trainready.cmd").write_text(f"@echo off\nrem {SIGNATURE}.\n")
    running = windows.start("run", "--", "python", "-c", "import time; print('waiting'); time.sleep(900)")
    running.expect("waiting")

    shown = windows.install(next_release(manager_wheel, windows.work / "next release"))

    after = json.loads(record.read_bytes())
    assert (after["previous"], after["launcher"]) == (before["manager"], str(LAUNCHER))
    assert after["manager"].encode() in (windows.home / "bin/trainready.exe").read_bytes()
    assert not (windows.home / "bin/trainready.cmd").exists()
    assert "Environment 1 (torch" in shown and "is up to date" in shown

    assert "a running program is using environment 1" in windows.run("uninstall", "--yes", status=1).stderr
    running.press_ctrl_c()
    running.wait()
    assert "KeyboardInterrupt" in running.text


def test_uninstall_removes_the_launcher_that_runs_it(windows):
    overrides = windows.prefix.variables()["WINEDLLOVERRIDES"].replace("powershell.exe=b", "powershell.exe=n")
    assert "Kept" not in windows.run("uninstall", "--yes", WINEDLLOVERRIDES=overrides).stdout
    assert windows.stored_path() == ""
    until(lambda: not windows.home.exists())
    assert (windows.work / RUN / "adapter_model.safetensors").exists()
