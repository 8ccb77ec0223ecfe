"""The user's settings, logins, proxies and certificates."""

import shutil
import socket

import pytest

from tests.support import indexes
from trainready.core.errors import BuildFault, TrainreadyError, Unreachable

pytestmark = [pytest.mark.slow, pytest.mark.linux]
LOGIN, IN_URL = "me:s3cr@t", "me:s3cr%40t"


@pytest.fixture
def candidate(world):
    candidate = world.plan("rx7900xtx-linux-debian-hipconfig-5-7").candidates[0]
    world.stock(candidate)
    return candidate


@pytest.fixture
def dead():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{closed.getsockname()[1]}"


def with_login(served):
    served.credentials = LOGIN
    return served.url.replace("://", f"://{IN_URL}@")


def files_with_the_password(world):
    return [path for path in world.home.root.rglob("*") if path.is_file() and b"s3cr" in path.read_bytes()]


@pytest.mark.parametrize("config", ["config/uv/uv.toml", "named.toml"])
def test_no_setting_brings_in_another_torch(world, candidate, config):
    rivals = [indexes.torch(version) for version in ("99.1", candidate.torch, f"{candidate.torch}+cpu")]
    rivals += indexes.placeholders(indexes.vendor_packages(candidate))
    rival = world.serve(indexes.publish(world.folder / "rival", rivals)).url
    (pins := world.folder / "pins.txt").write_text("torch==99.1\nsympy==0\n")
    for path in (world.folder / "uv.toml", world.folder / config):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(
            f'override-dependencies = ["torch==99.1"]\n[[index]]\nname = "bound"\nurl = "{rival}"'
        )
    world.set(UV_CONFIG_FILE=config if config == "named.toml" else None)
    world.set(UV_INDEX=f"bound={rival}", PIP_EXTRA_INDEX_URL=rival, UV_TORCH_BACKEND="cpu", UV_NO_SOURCES="1")
    world.set(UV_OVERRIDE=pins, UV_CONSTRAINT=pins, UV_BUILD_CONSTRAINT=pins, PIP_CONSTRAINT=pins)
    world.set(UV_OFFLINE="1", UV_NO_BUILD="1", UV_EXCLUDE_NEWER="2001-01-01", UV_PYTHON="2.7")
    world.set(PIP_FIND_LINKS=indexes.wheelhouse(world.folder / "wheels", rivals[:3]))
    assert world.install(candidate)["torch"] == candidate.version
    assert not list(world.site.glob("placeholder*"))


def test_sources_that_are_gone_are_passed_over(world, candidate, dead):
    wheels = indexes.wheelhouse(world.folder / "wheels", indexes.vendor_packages(candidate)[:1])
    world.set(PIP_FIND_LINKS=f"{wheels} {world.folder}/gone {world.index.url}/gone", PIP_EXTRA_INDEX_URL=dead)
    assert world.install(candidate)["torch"] == candidate.version
    log = world.home.log.read_text()
    assert log.count(f"warning: cannot reach {dead.removeprefix('http://')}") == 1
    assert f"warning: {world.folder}/gone does not exist" in log


@pytest.mark.parametrize("named", [True, False])
def test_a_complete_wheelhouse_needs_no_default_index(world, candidate, dead, named):
    packages = [*indexes.vendor_packages(candidate), *indexes.common_packages(candidate)]
    wheels = indexes.wheelhouse(world.folder / "wheels", packages)
    # The dead proxy keeps uv from its own default index.
    world.set(PIP_FIND_LINKS=wheels, PIP_INDEX_URL=dead if named else None, HTTPS_PROXY=dead)
    assert world.install(candidate)["torch"] == candidate.version
    next(wheels.glob("sympy*")).unlink()
    with pytest.raises(BuildFault, match="cannot be resolved; cannot reach"):
        world.lock(candidate)
    world.set(PIP_FIND_LINKS=None)
    with pytest.raises(Unreachable, match="cannot reach"):  # no lower build would fare better
        world.lock(candidate)


@pytest.mark.parametrize("way", ["pip", "uv", "netrc"])
def test_logins_work_and_are_written_nowhere(world, candidate, way):
    mirror, index = with_login(world.vendors), with_login(world.index)
    if way == "pip":
        world.set(TRAINREADY_MIRROR=mirror, PIP_INDEX_URL=index)
    elif way == "uv":
        world.set(TRAINREADY_MIRROR=mirror, PIP_INDEX_URL=None, UV_DEFAULT_INDEX=f"my-own={world.index.url}")
        world.set(UV_INDEX_MY_OWN_USERNAME="me", UV_INDEX_MY_OWN_PASSWORD="s3cr@t")
    else:
        (world.folder / "netrc").write_text("machine 127.0.0.1 login me password s3cr@t\n")
        world.set(NETRC=world.folder / "netrc")
    assert world.install(candidate)["torch"] == candidate.version
    assert files_with_the_password(world) == []


def test_no_command_prints_a_login(world, candidate):
    world.set(TRAINREADY_MIRROR=with_login(world.vendors), PIP_INDEX_URL=with_login(world.index))
    world.index.credentials = "me:another"
    runs = [world.user.run("snapshot"), world.user.run("plan", "--json", "--backend", "cpu")]
    runs.append(world.user.run("install", "--backend", "cpu", status=1))
    assert "hint: give the login" in runs[-1].stderr
    runs.append(world.user.run("install", status=2, PIP_INDEX_URL="http://me:s3cr/t@127.0.0.1/simple"))
    assert not [done for done in runs if "s3cr" in done.stdout + done.stderr]
    assert files_with_the_password(world) == []


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "PIP_PROXY"])
def test_all_goes_through_the_proxy(world, candidate, dead, variable):
    shutil.copytree(world.folder, (root := world.folder / "proxied") / dead.removeprefix("http://"))
    proxy = world.serve(root, proxy=True)
    world.set(TRAINREADY_MIRROR=f"{dead}/mirror", PIP_INDEX_URL=f"{dead}/default")
    world.set(**{variable: with_login(proxy)})
    assert world.install(candidate)["torch"] == candidate.version
    assert files_with_the_password(world) == []


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_a_private_authority_is_trusted_once_it_is_named(world, candidate):
    root, certificate = indexes.private_authority(world.folder)
    url = world.serve(world.folder, certificate=certificate).url
    world.set(TRAINREADY_MIRROR=f"{url}/mirror", PIP_INDEX_URL=f"{url}/default")
    with pytest.raises(TrainreadyError) as ours:
        world.lock(candidate)
    (world.folder / "pins.txt").write_text("sympy")
    with pytest.raises(Unreachable) as uvs:
        world.context.uv.run("pip", "compile", "pins.txt", "--default-index", f"{url}/default")
    assert "SSL_CERT_FILE" in ours.value.hint
    assert uvs.value.hint == ours.value.hint
    world.set(SSL_CERT_FILE=root.name)
    assert world.install(candidate)["torch"] == candidate.version
