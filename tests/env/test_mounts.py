"""A drive that is mounted `noexec` is named as the cause."""

import shutil

import pytest

from tests.support.cli import COMMAND, REPOSITORY

pytestmark = [pytest.mark.linux, pytest.mark.skipif(not shutil.which("unshare"), reason="needs unshare")]


def with_noexec(folder, command):
    """The command line that runs the command while this folder, with all in it, is mounted so."""
    script = 'mount --bind "$0" "$0" && mount -o remount,bind,noexec "$0" && exec "$@"'
    return ["unshare", "-rm", "sh", "-c", script, str(folder), *map(str, command)]


@pytest.mark.parametrize("command", [["sh", REPOSITORY / "install.sh"], [*COMMAND, "install"]])
def test_an_install_stops_before_it_fetches_anything(user, command):
    user.home.mkdir()
    said = user.run("--yes", command=with_noexec(user.home, command), status=1).stderr
    assert "noexec" in said and "set TRAINREADY_HOME" in said
    assert not [*user.home.glob("managers"), *user.home.glob("environments"), *user.home.rglob("*.whl")]


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["run", "python"], ["verify"]])
def test_a_node_that_mounts_the_home_so_says_that(template, arguments):
    said = template.run(*arguments, command=with_noexec(template.home, COMMAND), status=1).stderr
    assert "is on a drive that is mounted `noexec`" in said
