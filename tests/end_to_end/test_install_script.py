import hashlib
import io
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from uv import find_uv_bin

from ci.loopback import serve
from tests.support import indexes, prepared
from tests.support.bytecode import lending_bytecode
from tests.support.cli import REPOSITORY
from trainready.bundle.layout import SCRIPTS
from trainready.env.inspect.contents import site_packages

pytestmark = [pytest.mark.slow, pytest.mark.linux]

SCRIPT = REPOSITORY / "install.sh"
NO_GPU = ("--backend", "mps")  # the manager is installed, and its plan is refused at once


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run(
        [find_uv_bin(), "build", "--quiet", "--wheel", "--out-dir", folder, REPOSITORY], check=True
    )
    return next(folder.glob("*.whl"))


@pytest.fixture
def newcomer(user, tiny_wheels):
    """A user who has Python and uv, and no trace of this checkout."""
    tools = user.folder / "tools"
    tools.mkdir()
    (tools / "uv").symlink_to(find_uv_bin())
    (tools / "python3").symlink_to(Path(sys.executable).resolve())
    user.env |= {"PATH": f"{tools}:/usr/bin:/bin", "HOME": str(user.folder)}
    # The manager's own packages are in that cache.
    user.env |= {"PIP_FIND_LINKS": str(tiny_wheels), "PIP_NO_INDEX": "1", "UV_CACHE_DIR": str(prepared.CACHE)}
    return user


@pytest.fixture
def echo_wheel(newcomer):
    """A manager that only prints its arguments, and needs one package."""
    files = {
        "trainready/__main__.py": "import sys, needed; print(*sys.argv[1:], sep='|')",
        "trainready/cli/bootstrap.py": "import os, sys; print(os.path.basename(sys.prefix))",
    }
    newcomer.env["UV_CACHE_DIR"] = None
    return indexes.Package("trainready", "1", ["needed"], files).write(newcomer.folder)


def trainready(user):
    return [str(user.folder / "bin/trainready")]


def path_with_pip_and_no_uv(user):
    (user.folder / "tools/uv").unlink()
    venv = user.folder / "with-pip"
    subprocess.run([sys._base_executable, "-m", "venv", "--without-pip", venv], check=True)
    (site_packages(venv) / "pip").symlink_to(prepared.SITE / "pip")  # ensurepip takes seconds
    return f"{venv}/bin:/usr/bin:/bin"


def test_the_script_is_short():
    assert len(SCRIPT.read_text().splitlines()) < 200


@pytest.mark.parametrize("shell", ["dash", "bash"])
def test_a_download_cut_short_does_nothing(newcomer, shell):
    text = SCRIPT.read_bytes().rstrip()
    for end in [*range(0, len(text), 97), *range(len(text) - 30, len(text))]:
        env = newcomer.env | {"TRAINREADY_SOURCE": str(REPOSITORY)}
        done = subprocess.run([shell], input=text[:end], env=env, capture_output=True, check=False)
        assert not done.stdout
        assert not newcomer.home.exists(), text[:end][-80:]


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["--help"], 0),
        (["--yes", "--frobnicate"], 2),
        (["--backend"], 2),
        (["--backend", "vulkan"], 2),
        (["--backend=vulkan"], 2),
        (["doctor"], 2),
    ],
)
def test_help_and_unknown_flags_install_nothing(newcomer, arguments, status):
    done = newcomer.run(SCRIPT, *arguments, command=["dash"], status=status)
    assert "install.sh" in done.stdout + done.stderr
    assert not newcomer.home.exists()


def test_the_script_takes_every_flag_of_install(user):
    flags = set(re.findall(r"--[a-z-]+", user.run("install", "--help").stdout))
    assert flags == set(re.findall(r"--[a-z-]+", user.run(SCRIPT, "--help", command=["dash"]).stdout))
    for flag in flags:
        outcomes = (user.start(SCRIPT, flag, *value, "--help", command=["dash"]) for value in ([], ["x"]))
        assert any(child.communicate()[1] == "" for child in outcomes), flag


def test_the_manager_comes_from_pips_wheelhouse_alone_and_gets_the_arguments(newcomer, echo_wheel):
    indexes.Package("needed", "1", files={"needed.py": ""}).write(newcomer.folder / "my wheels")
    with serve(newcomer.folder) as index:
        newcomer.env |= {"PIP_FIND_LINKS": "my wheels", "PIP_INDEX_URL": index.url}
        arguments = ("--venv", "an env", "--backend=CPU", "--for", "Ryzen AI Max+ 395")
        done = newcomer.run(SCRIPT, *arguments, command=["dash"], TRAINREADY_SOURCE=str(echo_wheel))
    assert done.stdout == "install|--venv|an env|--backend=CPU|--for|Ryzen AI Max+ 395\n"
    assert not index.requests


def test_a_refused_home_is_left_as_it_was(newcomer, wheel):
    (newcomer.home / "environments").mkdir(parents=True)
    newcomer.env |= {"TRAINREADY_SOURCE": str(wheel), "UV_CACHE_DIR": None, "PIP_NO_INDEX": None}
    assert "was not made by trainready" in newcomer.run(SCRIPT, command=["dash"], status=2).stderr
    assert list(newcomer.home.rglob("*")) == [newcomer.home / "environments"]


def test_piped_without_a_release_it_never_installs_by_name(newcomer):
    with SCRIPT.open() as script:
        assert "names no release" in newcomer.run(command=["dash"], stdin=script, status=2).stderr


def test_piped_from_a_server_it_ends_in_a_passed_smoke_test(newcomer, wheel, real_wheels, tmp_path):
    """The script is stamped as in a release. The real torch comes from a stand-in for its vendor's index."""
    site = tmp_path / "site"
    vendor = site / "download.pytorch.org/whl/cpu/torch"
    vendor.mkdir(parents=True)
    others = tmp_path / "others"
    shutil.copytree(real_wheels, others, symlinks=True)
    torch = next(others.glob("torch-*")).rename(vendor / next(others.glob("torch-*")).name)
    (vendor / "index.html").write_text(f'<a href="{torch.name.replace("+", "%2B")}">torch</a>')
    (site / "releases.test").mkdir()
    shutil.copy(wheel, site / "releases.test")
    stamped = SCRIPT.read_text().replace(
        "RELEASE_URL=''", f"RELEASE_URL='https://releases.test/{wheel.name}'"
    )
    sha256 = hashlib.sha256(wheel.read_bytes()).hexdigest()
    (site / "install.sh").write_text(stamped.replace("RELEASE_SHA256=''", f"RELEASE_SHA256='{sha256}'"))

    with serve(site) as server, lending_bytecode(prepared.SITE, newcomer.home):
        newcomer.env |= {"TRAINREADY_MIRROR": server.url, "PIP_FIND_LINKS": str(others), "PIP_NO_INDEX": None}
        line = f"curl -fsSL {server.url}/install.sh | sh -s -- --backend cpu"
        done = newcomer.run("-c", line, command=["dash"])
        assert "Verified in" in done.stdout
        assert f"{newcomer.folder}/bin/trainready run -- python" in done.stdout
        assert server.sent[torch.name] < 1.1 * torch.stat().st_size
        assert "is up to date" in newcomer.run("-c", line, command=["dash"]).stdout
        as_file = (SCRIPT, "--yes", "--backend", "cpu")
        done = newcomer.run(*as_file, command=["bash"], TRAINREADY_SOURCE=str(wheel))
        assert "is up to date" in done.stdout

    assert len(list((newcomer.home / "managers").iterdir())) == 1
    assert not (newcomer.folder / ".bashrc").exists()
    (newcomer.folder / ".bashrc").write_text("alias l=ls")
    for _ in range(2):
        newcomer.run(
            "install",
            "--modify-path",
            command=trainready(newcomer),
            TRAINREADY_HOME=None,
            TRAINREADY_MIRROR=str(tmp_path),
        )
    assert (newcomer.folder / ".bashrc").read_text().count("trainready") == 1
    assert newcomer.run("-c", ". ./.bashrc; trainready --version", command=["bash"]).stdout.startswith(
        "trainready"
    )

    model = "distilbert/distilgpt2"
    evidence = newcomer.json("verify", "--model", model, command=trainready(newcomer), HOME=str(Path.home()))
    assert (evidence["passed"], evidence["model"], len(evidence["model_revision"])) == (True, model, 40)
    skipped = {check["name"] for check in evidence["checks"] if check["status"] == "skipped"}
    assert skipped - {"bf16"} == (set() if any(others.glob("torchvision-*")) else {"torchvision"})
    assert evidence["losses"][-1] <= 0.8 * evidence["losses"][0]

    newcomer.run("uninstall", "--yes", command=trainready(newcomer))
    assert not newcomer.home.exists()
    assert not list((newcomer.folder / "bin").iterdir())
    assert (newcomer.folder / ".bashrc").read_text() == "alias l=ls\n"


def test_the_wheel_holds_the_three_packages(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.partition("/")[0] for name in names if "dist-info" not in name} == {
        "trainready",
        "trainready_runtime",
        "trainready_kernels",
    }


def test_a_git_url_installs_and_the_same_command_updates(newcomer, tmp_path):
    clone = tmp_path / "origin"
    clone.mkdir()
    for name in ("src", "kernels", "manifests", "ci", "pyproject.toml", "README.md", "LICENSE", *SCRIPTS):
        (shutil.copytree if (REPOSITORY / name).is_dir() else shutil.copy)(REPOSITORY / name, clone / name)
    commit = "git init -q && git add . && git -c user.name=t -c user.email=t@example.com commit -qm change"
    subprocess.run(commit, shell=True, cwd=clone, check=True)
    newcomer.env |= {"TRAINREADY_SOURCE": f"git+{clone.as_uri()}", "PIP_NO_INDEX": None}
    newcomer.run(SCRIPT, *NO_GPU, command=["dash"], status=3)

    version = clone / "src/trainready/__init__.py"
    version.write_text(re.sub(r'__version__ = ".*"', '__version__ = "99.0"', version.read_text()))
    subprocess.run(commit, shell=True, cwd=clone, check=True)
    newcomer.run(SCRIPT, *NO_GPU, command=["dash"], status=3)
    assert newcomer.run("--version", command=trainready(newcomer)).stdout == "trainready 99.0\n"


def test_with_no_uv_it_comes_through_pip(newcomer, wheel):
    newcomer.run(
        SCRIPT,
        *NO_GPU,
        command=["dash"],
        status=3,
        TRAINREADY_SOURCE=str(wheel),
        PATH=path_with_pip_and_no_uv(newcomer),
        PIP_NO_INDEX=None,
    )
    assert (newcomer.home / "bootstrap-uv/uv").exists()


def test_with_no_pip_the_archive_must_have_its_pinned_hash(newcomer, wheel):
    (newcomer.folder / "tools/uv").unlink()  # and PIP_NO_INDEX keeps pip from finding one
    target = f"uv-{os.uname().machine}-unknown-linux-musl"
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz", compresslevel=1) as tar:
        tar.add(find_uv_bin(), f"{target}/uv")
    release = re.search(r"UV_RELEASE='(.*)'", SCRIPT.read_text())[1]
    folder = newcomer.folder / f"mirror/releases.astral.sh/github/uv/releases/download/{release}"
    folder.mkdir(parents=True)
    (folder / f"{target}.tar.gz").write_bytes(archive.getvalue())
    newcomer.env["TRAINREADY_SOURCE"] = str(wheel)

    assert "arrived with the wrong hash" in newcomer.run(SCRIPT, command=["dash"], status=1).stderr
    assert not newcomer.home.exists()

    repinned = newcomer.folder / "install.sh"
    repinned.write_text(
        re.sub("[0-9a-f]{64}", hashlib.sha256(archive.getvalue()).hexdigest(), SCRIPT.read_text())
    )
    newcomer.run(repinned, *NO_GPU, command=["dash"], status=3)
    assert newcomer.run("--version", command=trainready(newcomer)).stdout.startswith("trainready ")


def test_somebody_elses_command_is_not_overwritten(newcomer, wheel):
    (newcomer.folder / "bin").mkdir()
    (newcomer.folder / "bin/trainready").write_text("mine")
    done = newcomer.run(SCRIPT, command=["dash"], status=2, TRAINREADY_SOURCE=str(wheel))
    assert "is not trainready's launcher" in done.stderr
    assert (newcomer.folder / "bin/trainready").read_text() == "mine"


def on_a_small_disk(user, kilobytes):
    """Returns the start of a command line under which the user's home is a disk of that size."""
    user.home.mkdir(exist_ok=True)
    return [
        shutil.which("bwrap"),
        "--dev-bind",
        "/",
        "/",
        "--size",
        f"{kilobytes}000",
        "--tmpfs",
        str(user.home),
    ]


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
@pytest.mark.parametrize(("has_uv", "kilobytes"), [(True, 4), (True, 70), (False, 2000)])
def test_a_full_disk_is_named_at_whichever_step_meets_it(newcomer, echo_wheel, has_uv, kilobytes):
    if not has_uv:
        newcomer.env["PATH"] = path_with_pip_and_no_uv(newcomer)
    command = [*on_a_small_disk(newcomer, kilobytes), "sh", str(SCRIPT)]
    indexes.Package("needed", "1", [], {"needed.py": "#" * 10**5}).write(newcomer.folder)
    links = f"{newcomer.folder} {newcomer.env['PIP_FIND_LINKS']}"
    done = newcomer.run(command=command, status=1, TRAINREADY_SOURCE=str(echo_wheel), PIP_FIND_LINKS=links)
    assert f"error: the disk is full: {newcomer.home}\n\nhint: free some space" in done.stderr
