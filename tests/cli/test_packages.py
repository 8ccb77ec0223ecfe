"""`add`, `remove`, and plain pip beside them, in an installed environment."""

import shutil
from pathlib import Path

import pytest
from uv import find_uv_bin

from ci.loopback import serve
from tests.support.indexes import Package, torch, wheelhouse
from trainready.packages.lock import lockfile

pytestmark = [pytest.mark.slow, pytest.mark.linux]

TOOL = {
    "tool.py": "def main():\n    import sys; print(sys.prefix)\n",
    "tool-1.0.dist-info/entry_points.txt": "[console_scripts]\ntool = tool:main\n",
}


@pytest.fixture
def torch_version(tiny_env):
    return lockfile.read(tiny_env.environment() / "pylock.toml").versions["torch"]


@pytest.fixture
def shop(tiny_env, torch_version):
    """A wheelhouse that also holds torches that are not candidates, and packages that want them."""
    version = torch_version.partition("+")[0]
    packages = [
        torch("99.0", backend="cuda"),
        Package("greedy", "1.0", ["torch>=99"]),
        Package("modest", "2.0", ["torch>=99"]),
        Package("modest", "1.0", [f"torch=={version}", "helper"], {"modest.py": ""}),
        Package("helper", "1.0", files={"helper.py": ""}),
        Package("torchvision", "1.0", ["torch"]),
    ]
    tiny_env.env["PIP_FIND_LINKS"] += f" {wheelhouse(tiny_env.folder / 'shop', packages)}"
    return tiny_env


def names(user):
    return {path.name.partition("-")[0] for path in user.site_packages().glob("*.dist-info")}


@pytest.mark.parametrize(
    ("spec", "status", "cause"),
    [
        ("greedy", 1, "greedy depend on torch>=99"),
        ("torch==99.0", 1, "cannot be installed beside torch"),
        ("transformers<5", 1, "conflicts with the environment's packages"),
        ("no such package!", 2, "is not a requirement"),
        ("./absent.whl", 2, "does not exist"),
    ],
)
def test_what_cannot_be_added_is_explained_and_changes_nothing(shop, spec, status, cause):
    assert cause in shop.run("add", spec, status=status).stderr.replace("depends", "depend")
    assert [path.name for path in (shop.home / "environments").iterdir()] == ["1"]


def test_a_torchvision_for_another_torch_is_not_added(shop):
    assert "no source has torchvision for torch" in shop.run("add", "torchvision", status=1).stderr
    assert shop.active() == 1


def test_added_packages_survive_an_update_and_remove_undoes_add(shop):
    before = names(shop)
    assert shop.json("add", "modest")["added"] == {"helper": "1.0", "modest": "1.0"}
    assert shop.json("add", "modest")["changed"] is False
    wheel = Package("tool", "1.0", files=TOOL).write(shop.folder)
    shop.run("run", "pip", "install", wheel)
    wheel.unlink()  # no source has it now

    newer = shop.json("plan", "--offline")["torch_version"]
    torch(newer).write(shop.folder / "shop")
    assert f"skipped torch {newer}" in (said := shop.run("install", "--force").stderr)
    assert "modest 1.0 needs torch==" in said
    assert names(shop) - before == {"modest", "helper", "tool"}
    assert shop.run("run", "tool").stdout == f"{shop.environment(3)}\n"

    assert "modest needs helper" in shop.run("remove", "helper", status=2).stderr
    assert "you added modest and tool" in shop.run("remove", "numpy", status=2).stderr
    assert shop.json("remove", "Modest")["removed"] == {"helper": "1.0", "modest": "1.0"}
    assert names(shop) - before == {"tool"}


def test_a_package_that_breaks_training_is_not_activated(shop):
    wheel = Package(
        "spoiler", "1.0", files={"spoiler.pth": "import sys; sys.modules['peft'] = None\n"}
    ).write(shop.folder)
    said = shop.run("add", wheel, status=1).stderr
    assert "that change breaks the environment: it failed its smoke fine-tune" in said
    assert shop.active() == 1


@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.parametrize("through", ["run", "env"])
def test_a_plain_install_cannot_replace_torch(shop, torch_version, installer, through):
    command = "pip install" if installer == "pip" else f"{find_uv_bin()} pip install --no-index"
    command += " --find-links shop"

    def attempt(arguments, status):
        if through == "run":
            return shop.run("run", "sh", "-c", f"{command} {arguments}", status=status)
        return shop.run("-c", f"{shop.run('env').stdout}{command} {arguments}", command=["sh"], status=status)

    attempt("greedy", status=1)
    attempt("modest", status=0)
    installed = {Path(path).stem for path in shop.site_packages().glob("*.dist-info")}
    assert {"modest-1.0", f"torch-{torch_version}"} <= installed


def test_a_repair_takes_a_fork_from_its_origin_and_keeps_the_way_back(shop):
    fork = Package("helper", "1.0", files={"helper.py": "print('the fork')"}).write(shop.folder / "forks")
    shop.run("add", fork)
    shell = shop.run("env").stdout
    (shop.site_packages() / "helper.py").unlink()
    shop.run("doctor", "--fix")
    assert shop.run("-c", f"{shell}python -c 'import helper'", command=["sh"]).stdout == "the fork\n"
    assert [each["number"] for each in shop.json("list")["environments"]] == [1, 3]
    assert shop.json("rollback")["number"] == 1


def test_a_version_that_breaks_a_check_is_refused(tiny_env):
    broken = Package("gguf", "0.99", files={"gguf/__init__.py": "raise ValueError('no writer here')"})
    said = tiny_env.run("add", broken.write(tiny_env.folder), status=1).stderr
    assert "that change breaks the environment: it failed the check `gguf_export`" in said
    assert tiny_env.active() == 1


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
def test_a_disk_that_fills_while_a_url_is_fetched_is_named(tiny_env):
    wheel = Package("large", "1.0", padding=20_000_000).write(tiny_env.folder / "served")
    (cache := tiny_env.folder / "cache").mkdir()
    small = ["bwrap", "--dev-bind", "/", "/", "--size", "2000000", "--tmpfs", str(cache), *tiny_env.command]
    with serve(wheel.parent) as served:
        url = f"{served.url}/{wheel.name}"
        done = tiny_env.run(
            "add", url, command=small, status=1, UV_CACHE_DIR=str(cache), no_proxy="127.0.0.1"
        )
    assert "the disk is full" in done.stderr
