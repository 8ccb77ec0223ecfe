"""The home's wheelhouse records its downloads, and never writes over a wheel of the user's."""

import hashlib
import threading

import httpx
import pytest

from ci.loopback import serve
from trainready.core.errors import TrainreadyError
from trainready.core.home import Home
from trainready.env.store import clean, state
from trainready.packages.sources.download import Wheelhouse
from trainready.packages.sources.files import File

NAME, CONTENT = "tool-1.0-py3-none-any.whl", b"from the index"


@pytest.fixture
def home(tmp_path):
    home = Home(tmp_path / "home")
    with state.exclusive(home):
        yield home


@pytest.fixture
def fetch(tmp_path, home):
    (tmp_path / NAME).write_bytes(CONTENT)
    with serve(tmp_path) as server, httpx.Client() as client:
        file = File("tool", "1.0", f"{server.url}/{NAME}", hashlib.sha256(CONTENT).hexdigest())
        yield lambda: Wheelhouse(home.wheelhouse, client).fetch(file, lambda *_: None, threading.Event())


@pytest.mark.parametrize("users_own", [False, True])
def test_clean_deletes_a_wheel_only_if_it_was_downloaded(home, fetch, users_own):
    if users_own:
        (home.wheelhouse / NAME).write_bytes(CONTENT)
    fetch()
    clean.clean(home, everything=True)
    assert (home.wheelhouse / NAME).exists() == users_own


def test_a_download_does_not_replace_the_users_wheel_of_the_same_name(home, fetch):
    (home.wheelhouse / NAME).write_bytes(b"my own build")
    with pytest.raises(TrainreadyError, match="trainready did not put it there"):
        fetch()
    assert (home.wheelhouse / NAME).read_bytes() == b"my own build"


def test_a_damaged_download_is_replaced(home, fetch):
    fetch()
    (home.wheelhouse / NAME).write_bytes(CONTENT[:3])
    fetch()
    assert (home.wheelhouse / NAME).read_bytes() == CONTENT
