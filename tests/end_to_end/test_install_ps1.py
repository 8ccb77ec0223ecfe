import hashlib
import json
import os
import re
import shutil
import zipfile
from pathlib import Path

import pytest
from uv import find_uv_bin

from ci.loopback import serve
from tests.end_to_end.test_install_script import (  # noqa: F401
    newcomer,
    on_a_small_disk,
    path_with_pip_and_no_uv,
    trainready,
    wheel,
)
from tests.probe.stand_ins import PWSH, needs_pwsh, tool
from tests.support.cli import REPOSITORY

# ruff: noqa: F811 (the imported fixtures are named as arguments)
pytestmark = [pytest.mark.slow, pytest.mark.linux, needs_pwsh]

SCRIPT = REPOSITORY / "install.ps1"
AS_FILE = [PWSH, "-NoProfile", "-File"]
AS_TYPED = [PWSH, "-NoProfile", "-Command"]
NO_GPU = ("-Backend", "mps")  # the manager is installed, and its plan is refused at once
STATE = """function Get-State {
    Get-ChildItem env:, function: | ForEach-Object { "$($_.Name)=$($_.Value)" }
    (Get-Variable -Scope 1).Name
    "$ErrorActionPreference $ProgressPreference $PWD"
}
$before = Get-State; $LASTEXITCODE = 0; $before = Get-State
"""
CHANGES = "; $LASTEXITCODE; (Compare-Object $before (Get-State)).InputObject; 'still open'"


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.fixture
def echoing(newcomer):
    """Installs, with real uv, a manager that only prints its arguments."""
    path = newcomer.folder / "trainready-1-py3-none-any.whl"
    files = {
        "trainready/__main__.py": "import json, sys; print(json.dumps(sys.argv[1:])); sys.exit(3)",
        "trainready/cli/bootstrap.py": "import os, sys; print(os.path.basename(sys.prefix))",
        "trainready-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: trainready\nVersion: 1\n",
        "trainready-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "trainready-1.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    newcomer.env |= {"TRAINREADY_SOURCE": path.name, "UV_CACHE_DIR": None}
    return newcomer


@pytest.fixture
def bundle(echoing):
    folder = echoing.folder / "a [bündle] 100%"
    for name, source in ("bin", find_uv_bin()), ("wheels", next(echoing.folder.glob("*.whl"))):
        (folder / name).mkdir(parents=True)
        shutil.copy(source, folder / name)
    (folder / "notes.txt").write_text("whole")
    sums = [f"{sha256(path)}  {path.relative_to(folder)}\n" for path in folder.rglob("*") if path.is_file()]
    (folder / "SHA256SUMS").write_text("".join(sums))
    (echoing.folder / "tools/uv").unlink()
    echoing.env["TRAINREADY_SOURCE"] = None
    return folder


def test_the_script_is_short_ascii_and_pins_the_uv_of_its_twin():
    text = SCRIPT.read_text(encoding="ascii")
    assert len(text.splitlines()) < 250
    for stamp in (r"UV_RELEASE='.*'", "RELEASE_URL=''", "RELEASE_SHA256=''"):
        assert re.findall(stamp, text) == re.findall(stamp, (REPOSITORY / "install.sh").read_text())


def test_it_has_no_syntax_that_powershell_5_lacks(user):
    newer = "'AndAnd', 'OrOr', 'QuestionMark', 'QuestionQuestion', 'QuestionQuestionEquals', 'QuestionDot'"
    line = f"""$tokens = $faults = $null
        $null = [Management.Automation.Language.Parser]::ParseFile('{SCRIPT}', [ref]$tokens, [ref]$faults)
        $faults; $tokens | Where-Object Kind -in {newer}; $tokens.Count -gt 100"""
    assert user.run(line, command=AS_TYPED).stdout == "True\n"


def test_a_download_cut_short_does_nothing(echoing):
    line = f"""$text = [IO.File]::ReadAllText('{SCRIPT}').TrimEnd(); $ErrorActionPreference = 'Stop'
        $last = $text.Length - 1
        foreach ($end in 1..$last | Where-Object {{ $_ % 97 -eq 0 -or $_ -gt $last - 40 }}) {{
            try {{ $text.Substring(0, $end) | iex }} catch {{ }}
        }}; 'done'"""
    done = echoing.run(line, command=AS_TYPED)
    assert (done.stdout, done.stderr, echoing.home.exists()) == ("done\n", "", False)


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["-Help"], 0, "usage: install.ps1"),
        (["-Yes", "-Frobnicate"], 2, "unknown option -Frobnicate"),
        (["-Backend"], 2, "-Backend needs a value"),
        (["-Backend", "-Yes"], 2, "-Backend needs a value"),
        (["-From", "nowhere"], 2, "it has no SHA256SUMS"),
    ],
)
def test_help_and_bad_options_install_nothing(echoing, arguments, status, said):
    done = echoing.run(SCRIPT, *arguments, command=AS_FILE, status=status)
    assert said in done.stdout + done.stderr
    assert not echoing.home.exists()


def test_the_script_offers_every_flag_of_install(user):
    flags = re.findall(r"--([a-z-]+)", user.run("install", "--help").stdout)
    offered = re.findall(r" -([A-Z]\w+)", user.run(SCRIPT, "-Help", command=AS_FILE).stdout)
    assert {flag.title().replace("-", "") for flag in flags} <= set(offered)


def test_parameters_and_variables_reach_the_manager_and_its_status_comes_back(echoing):
    options = "-yes -Force:$false -Gpu 0,2 -Torch 2.10 -With a,b -With c -Venv 'my venv/' -NoKernels"
    options += " -For 'Ryzen AI Max+ 395' -Machine node.json"
    variables = {"TRAINREADY_MODIFY_PATH": "1", "TRAINREADY_FORCE": "1", "TRAINREADY_JSON": "0"}
    variables |= {"TRAINREADY_BACKEND": "rocm", "TRAINREADY_GPU": "7"}
    line = f"& '{SCRIPT}' {options}; exit $LASTEXITCODE"
    assert json.loads(echoing.run(line, command=AS_TYPED, status=3, **variables).stdout) == [
        *("install", "--yes", "--modify-path", "--no-kernels", "--backend", "rocm", "--gpu", "0,2"),
        *("--torch", "2.10", "--with", "a", "--with", "b", "--with", "c"),
        *("--venv", f"{echoing.folder}/my venv"),
        *("--for", "Ryzen AI Max+ 395", "--machine", f"{echoing.folder}/node.json"),
    ]


@pytest.mark.parametrize(
    ("source", "printed"),
    [({}, '["install"]\n3\n'), ({"TRAINREADY_SOURCE": None}, "2\n")],
    ids=["ran", "failed"],
)
def test_under_iex_the_shell_stays_open_and_as_it_was(echoing, source, printed):
    """From within a strict script of the user's, whose own arguments are not ours."""
    with serve(REPOSITORY) as server:
        line = (
            f"{STATE}Set-StrictMode -Version Latest; irm {server.url}/install.ps1 | iex; Set-StrictMode -Off"
        )
        (echoing.folder / "mine.ps1").write_text(line + CHANGES)
        variables = {"TRAINREADY_HOME": None, "UV_PYTHON": "2.7", **source}
        done = echoing.run("mine.ps1", "-Mine", command=AS_FILE, **variables)
    assert done.stdout == f"{printed}still open\n"
    assert ("names no release" in done.stderr) == bool(source)


def test_a_release_must_have_its_stamped_hash(echoing):
    name = echoing.env.pop("TRAINREADY_SOURCE")
    stamped = SCRIPT.read_text().replace("RELEASE_SHA256=''", f"RELEASE_SHA256='{'0' * 64}'")
    with serve(echoing.folder) as server:
        url = f"{server.url.replace('//', '//me:secret@')}/{name}"
        (echoing.folder / "install.ps1").write_text(stamped.replace("RELEASE_URL=''", f"RELEASE_URL='{url}'"))
        said = echoing.run("install.ps1", command=AS_FILE, status=1, TRAINREADY_MIRROR=None).stderr
    assert "Hash mismatch" in said
    assert "secret" not in said
    assert not list((echoing.home / "managers").iterdir())


def test_with_no_uv_the_archive_must_have_its_hash_and_the_stores_python_is_not_started(echoing):
    (echoing.folder / "tools/uv").unlink()  # and PIP_NO_INDEX keeps pip from finding one
    tool(echoing.folder / "WindowsApps", "python", f"touch {echoing.folder}/store")
    release = re.search(r"UV_RELEASE='(.*)'", SCRIPT.read_text())[1]
    folder = echoing.folder / f"mirror/releases.astral.sh/github/uv/releases/download/{release}"
    folder.mkdir(parents=True)
    with zipfile.ZipFile(folder / "uv-aarch64-pc-windows-msvc.zip", "w") as archive:
        archive.write(tool(echoing.folder / "flat", "uv.exe", f'exec {find_uv_bin()} "$@"'), "uv.exe")
    echoing.env |= {"PROCESSOR_ARCHITECTURE": "ARM64", "PIP_FIND_LINKS": None}
    echoing.env["PATH"] += f":{echoing.folder}/WindowsApps"
    assert "arrived with the wrong hash" in echoing.run(SCRIPT, command=AS_FILE, status=1).stderr
    assert not list((echoing.home / "managers").iterdir())

    repinned = re.sub("[0-9a-f]{64}", sha256(Path(archive.filename)), SCRIPT.read_text())
    (echoing.folder / "install.ps1").write_text(repinned)
    with serve(echoing.folder / "mirror") as server:
        echoing.run("install.ps1", command=AS_FILE, status=3, TRAINREADY_MIRROR=server.url)
    assert os.access(echoing.home / "bootstrap-uv/uv", os.X_OK)
    assert not (echoing.folder / "store").exists()


def test_with_no_uv_it_comes_through_pip(echoing):
    echoing.run(SCRIPT, command=AS_FILE, status=3, PATH=path_with_pip_and_no_uv(echoing), PIP_NO_INDEX=None)
    assert (echoing.home / "bootstrap-uv/uv").exists()


def test_a_bundle_installs_with_no_request(echoing, bundle):
    with serve(echoing.folder) as server:
        sources = dict.fromkeys(["UV_FIND_LINKS", "UV_INDEX", "TRAINREADY_MIRROR"], server.url)
        done = echoing.run(SCRIPT, "-From", bundle.name, command=AS_FILE, status=3, **sources)
    assert json.loads(done.stdout) == ["install", "--from", str(bundle)]
    assert not server.requests


def test_a_bundles_python_is_that_of_its_wheels_and_comes_from_the_bundle(echoing, bundle):
    (bundle / "wheels/msgspec-1-cp39-cp39-any.whl").touch()
    said = echoing.run(SCRIPT, "-From", bundle, command=AS_FILE, status=1).stderr
    assert "Python 3.9 is not installed" in said
    assert re.search(r"/python/\d+/cpython-3\.9", said)


@pytest.mark.parametrize(
    ("harm", "word"), [(Path.unlink, "missing"), (lambda path: path.write_text(""), "damaged")]
)
def test_a_bundle_is_checked_before_anything_changes(echoing, bundle, harm, word):
    harm(bundle / "notes.txt")
    assert f"notes.txt is {word}" in echoing.run(SCRIPT, "-From", bundle, command=AS_FILE, status=1).stderr
    assert not echoing.home.exists()


def test_from_a_clone_somebody_elses_command_is_not_overwritten(newcomer):
    mine = Path(tool(newcomer.folder / "bin", "trainready", "mine"))
    assert "is not trainready's launcher" in newcomer.run(SCRIPT, *NO_GPU, command=AS_FILE, status=2).stderr
    assert mine.read_text().endswith("mine\n")


def test_piped_from_a_server_it_ends_in_a_passed_smoke_test(newcomer, wheel, tmp_path):
    site = tmp_path / "site"
    (site / "releases.test").mkdir(parents=True)
    shutil.copy(wheel, site / "releases.test")
    url = f"https://releases.test/{wheel.name}"
    stamped = SCRIPT.read_text().replace("RELEASE_URL=''", f"RELEASE_URL='{url}'")
    (site / "install.ps1").write_text(
        stamped.replace("RELEASE_SHA256=''", f"RELEASE_SHA256='{sha256(wheel)}'")
    )
    with serve(site) as server:
        newcomer.env |= {"TRAINREADY_MIRROR": server.url, "TRAINREADY_BACKEND": "cpu"}
        line = f"irm {server.url}/install.ps1 | iex; exit $LASTEXITCODE"
        assert "Verified in" in newcomer.run(line, command=AS_TYPED).stdout
        assert "is up to date" in newcomer.run(line, command=AS_TYPED).stdout
    assert len(list((newcomer.home / "managers").iterdir())) == 1
    newcomer.run("uninstall", "--yes", command=trainready(newcomer))
    assert not newcomer.home.exists()


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
def test_a_full_disk_is_named(echoing):
    done = echoing.run(command=[*on_a_small_disk(echoing, 4), *AS_FILE, str(SCRIPT)], status=1)
    assert f"error: the disk is full: {echoing.home}\n\nhint: free some space" in done.stderr
